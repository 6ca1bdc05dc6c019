"""symwin in torch.distributed."""

from symwin.torch._adopt import comm_from_group
from symwin.torch._memory import empty

__all__ = ["comm_from_group", "empty"]
