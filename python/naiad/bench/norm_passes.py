"""The passes over memory that normalisation takes beside a convolution, as steps and in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class NormPass:
    """It reads `tensors` of the convolution's output shape, and then `vectors` by channel."""

    steps: str
    plain: Callable[..., list[Tensor]]
    tensors: int
    vectors: int
    writes: bool = True

    @property
    def trips(self) -> int:
        """How often a tensor's size crosses the memory bus."""
        return self.tensors + self.writes


def _statistics(z: Tensor) -> list[Tensor]:
    wide, dims = z.float() if z.itemsize < 4 else z, [0, *range(2, z.dim())]
    return [wide.sum(dims), wide.square().sum(dims)]


_AFFINE = "z = value; a = load_channel; b = load_channel; y = mul z a; y = add y b"
NORM_PASSES = {
    "statistics": NormPass(
        "z = value; sum z float32; sum z z float32", _statistics, 1, 0, writes=False
    ),
    "normalise": NormPass(
        f"{_AFFINE}; y = silu y; return y",
        lambda z, a, b: [F.silu(z * a + b)],
        1,
        2,
    ),
    "residual": NormPass(
        f"r = load; {_AFFINE}; y = add y r; y = relu y; return y",
        lambda z, r, a, b: [(z * a + b + r).relu()],
        2,
        2,
    ),
    "gradient": NormPass(
        f"g = load; {_AFFINE}; c = load_channel; g = mul g c; y = add y g; return y",
        lambda z, g, a, b, c: [z * a + b + g * c],
        2,
        3,
    ),
}
