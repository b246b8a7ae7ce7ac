"""Memory that gives away a kernel which leaves a result unwritten or reads past an operand."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_M_PERTURB = -6
# glibc fills new memory with the low byte's complement. All ones is NaN in every type.
_FILL_WITH_ONES = 0x100


@contextmanager
def poisoned(device: str) -> Iterator[None]:
    """Makes the allocator hand out NaN."""
    if device == "cuda":
        _poison_cached_blocks()
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, _FILL_WITH_ONES)
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


def _poison_cached_blocks() -> None:
    # Leaves room in the allocator's two pools, so that it has no need for fresh memory.
    room = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in [1 << 20] * 8]
    room.append(torch.empty(1 << 26, dtype=torch.uint8, device="cuda"))
    del room
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) != (0, 0):  # A CUDA graph may still use it.
            continue
        address, device = segment["address"], torch.device("cuda", segment["device"])
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                free = torch._C._construct_storage_from_data_pointer(address, device, block["size"])
                torch.empty(0, dtype=torch.uint8, device=device).set_(free).fill_(0xFF)
            address += block["size"]


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() < 3:
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, with the first dimension innermost."""
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def offset(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, one element into a buffer of NaN."""
    buffer = tensor.new_full([tensor.numel() + 64], torch.nan)
    return buffer[1 : 1 + tensor.numel()].view(tensor.shape).copy_(tensor)


def _window(tensor: torch.Tensor, margin: int, step: int) -> torch.Tensor:
    margins = [1] * (tensor.dim() - 1) + [margin]
    steps = [1] * (tensor.dim() - 1) + [step]
    axes = list(zip(tensor.shape, margins, steps, strict=True))
    buffer = tensor.new_full([size * step + 2 * margin for size, margin, step in axes], torch.nan)
    return buffer[tuple(slice(margin, -margin, step) for _, margin, step in axes)].copy_(tensor)


def window(tensor: torch.Tensor) -> torch.Tensor:
    """NaN on every side. Rows of a multiple of 8 elements keep their alignment."""
    return _window(tensor, margin=8, step=1)


def stepped(tensor: torch.Tensor) -> torch.Tensor:
    """NaN on every side, and between the elements of each row."""
    return _window(tensor, margin=1, step=2)


Layout = Callable[[torch.Tensor], torch.Tensor]
contiguous: Layout = torch.Tensor.contiguous
LAYOUTS: list[Layout] = [contiguous, channels_last, transposed, offset, window, stepped]
