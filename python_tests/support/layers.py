"""Small layers that check their own results, for tests of what surrounds the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

import naiad

from .targets import assert_accurate

ops = torch.ops.triton

GEOMETRY = ([1, 1], [1, 1], [1, 1], 1)
# That of TF32, which convolutions use by default.
LIMIT = 5e-4


def factors(device: str, rows: int = 48, columns: int = 40) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, 72, device=device), torch.randn(columns, 72, device=device)


def assert_product(result: Tensor, x: Tensor, weight: Tensor) -> None:
    assert_accurate(result, x.cpu().double() @ weight.cpu().double().T, 1e-5)


def check_linear(device: str, rows: int = 48, columns: int = 40) -> None:
    x, weight = factors(device, rows, columns)
    assert_product(ops.linear(x, weight), x, weight)


def check_conv(device: str, height: int = 9, width: int = 11) -> None:
    x, weight = torch.randn(2, 16, height, width), torch.randn(24, 16, 3, 3)
    result = ops.conv(x.to(device), weight.to(device), None, *GEOMETRY)
    assert_accurate(result, F.conv2d(x.double(), weight.double(), padding=1), LIMIT)


def counts_after_linear(device: str) -> dict[str, int]:
    check_linear(device)
    return naiad.cache_info()
