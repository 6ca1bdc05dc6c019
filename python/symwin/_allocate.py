"""New outputs, in the library of the caller's own arrays."""

import sys


def empty(like: type, shape: tuple[int, ...], dtype: str, device: str) -> object:
    """An array of the library that `like` is from, or `None` if that is no library we know."""
    if (torch := sys.modules.get("torch")) and issubclass(like, torch.Tensor):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    if (numpy := sys.modules.get("numpy")) and issubclass(like, numpy.ndarray) and device == "cpu":
        return numpy.empty(shape, dtype)
    if (cupy := sys.modules.get("cupy")) and issubclass(like, cupy.ndarray) and device != "cpu":
        with cupy.cuda.Device(int(device.partition(":")[2])):
            return cupy.empty(shape, dtype)
    return None
