"""Holds some of a GPU's multiprocessors from another stream, as NCCL does in a backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

# As many as a block of NCCL's has.
_WARPS = 16


@triton.jit
def _wait_for(release: tl.tensor, patience_ns: tl.constexpr) -> None:
    start = globaltimer()
    while (tl.load(release, volatile=True) == 0) & (globaltimer() - start < patience_ns):
        pass


@contextmanager
def holding(multiprocessors: int, patience_s: float = 5.0) -> Iterator[None]:
    """Nothing inside may wait for the whole device, as loading a kernel can."""
    total = torch.cuda.get_device_properties().multi_processor_count
    if not 0 < multiprocessors < total:
        raise ValueError(f"cannot hold {multiprocessors} of {total} multiprocessors")
    release, side = torch.empty((), dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    release.fill_(0)  # Loads the kernel that will let go.
    torch.cuda.synchronize()  # The blocks spread out only on an idle GPU.
    with torch.cuda.stream(side):
        _wait_for[multiprocessors,](release, int(1e9 * patience_s), num_warps=_WARPS)
    try:
        yield
        torch.cuda.current_stream().synchronize()
        if side.query():
            raise RuntimeError(f"the multiprocessors were let go after {patience_s:g} s")
    finally:
        release.fill_(1)
        side.synchronize()
