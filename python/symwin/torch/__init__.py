"""symwin in torch.distributed."""

from symwin.torch._adopt import comm_from_group

__all__ = ["comm_from_group"]
