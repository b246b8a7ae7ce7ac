"""Where a test runs, in which precision, and how accurate the result must be."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch

_PRECISIONS = {
    "float32": (torch.float32, 1e-5),
    "tf32": (torch.float32, 5e-4),
    "float16": (torch.float16, 5e-4),
    "bfloat16": (torch.bfloat16, 4e-3),
    "float64": (torch.float64, 1e-13),
}


@dataclass(frozen=True)
class Target:
    """A device and a precision."""

    device: str
    precision: str = "float32"

    @property
    def dtype(self) -> torch.dtype:
        return _PRECISIONS[self.precision][0]

    @property
    def limit(self) -> float:
        """The documented bound on the error's norm over the result's norm."""
        return _PRECISIONS[self.precision][1]

    def select(self) -> "Target":
        """Sets both TF32 switches for the rest of the test."""
        tf32 = self.precision == "tf32"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        return self

    def randn(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        """Drawn on the CPU, so that every device sees the same values."""
        return (torch.randn(shape, dtype=torch.float64) * scale).to(self.dtype).to(self.device)


def on_device(device: str, *values: Any, name: str) -> Any:
    """A test's parameters, marked if they need a GPU."""
    return pytest.param(*values, id=name, marks=[pytest.mark.gpu] if device == "cuda" else [])


def precisions(device: str) -> list[str]:
    return [name for name in _PRECISIONS if name != "tf32" or device == "cuda"]


DEVICES = [on_device(device, device, name=device) for device in ("cpu", "cuda")]
TARGETS = [
    on_device(device, Target(device, precision), name=f"{device}-{precision}")
    for device in ("cpu", "cuda")
    for precision in precisions(device)
]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The error's norm over the expected norm. NaN if `actual` has one."""
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    error = (actual - expected).norm()
    return 0.0 if error == 0 else (error / expected.norm()).item()


def assert_accurate(
    actual: torch.Tensor, expected: torch.Tensor, limit: float, what: str = "result"
) -> None:
    assert actual.shape == expected.shape, f"{what}: {actual.shape} is not {expected.shape}"
    error = relative_error(actual, expected)
    assert error <= limit, f"{what}: the error {error:.3g} is above {limit:.3g}"
