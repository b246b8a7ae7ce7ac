"""With TF32 off, every candidate keeps what float32 gives, whichever instructions it uses."""

from collections.abc import Callable, Iterator

import pytest
import torch
from torch import Tensor

from naiad._library import control
from support import memory
from support.calls import ops
from support.targets import assert_accurate

Product = Callable[[Tensor, Tensor], Tensor]


def pointwise_conv(x: Tensor, weight: Tensor) -> Tensor:
    image = x.T.contiguous()[None]
    return ops.conv(image, weight[..., None], None, [1], [0], [1], 1)[0].T


products = pytest.mark.parametrize("product", [ops.linear, pointwise_conv], ids=["linear", "conv"])


@pytest.fixture(autouse=True)
def _release_the_choice() -> Iterator[None]:
    yield
    control("force", candidate=None)


def each_result(product: Product, x: Tensor, weight: Tensor, device: str) -> Iterator[Tensor]:
    """Of each candidate, and again with the factors exchanged."""
    for exchanged in (False, True):
        factors = [factor.to(device) for factor in ((weight, x) if exchanged else (x, weight))]
        candidate, count = 0, 1
        while candidate < count:
            control("force", candidate=candidate)
            with memory.poisoned(device):
                result = product(*factors).cpu()
            candidate, count = candidate + 1, len(control("last")["candidates"])
            yield result.T if exchanged else result


@products
def test_a_selection_keeps_every_bit_at_every_scale(product: Product, device: str) -> None:
    x = (1 + torch.rand(384, 384)) * torch.randn(384, 384).sign()
    x *= 2.0 ** torch.randint(-100, 127, x.shape)
    x[0] = torch.finfo(torch.float32).max
    order = torch.randperm(384)
    for result in each_result(product, x, torch.eye(384)[order], device):
        assert torch.equal(result, x[:, order])


@products
def test_infinities_keep_their_signs(product: Product, device: str) -> None:
    x, weight = torch.randn(384, 384), torch.randn(384, 384)
    # Zeros, values with few bits, and values whose products with the largest float32 overflow.
    weight[:128] = weight[:128].round()
    weight[128:256] *= 10.0 ** torch.randint(1, 20, (128, 1))
    x[1, 5], x[2, 40], x[3, 7] = torch.inf, -torch.inf, torch.nan
    x[4, 100], x[4, 300] = torch.inf, torch.inf
    expected = (x.double()[:5, None] * weight.double()).sum(-1)
    for result in each_result(product, x, weight, device):
        torch.testing.assert_close(result[1:5].double(), expected[1:], equal_nan=True)
        assert_accurate(result[0], expected[0], 1e-5)
        assert result[5:].isfinite().all()


@products
def test_a_product_that_overflows_keeps_its_sign(product: Product, device: str) -> None:
    x, weight = torch.randn(384, 384), torch.randn(384, 384)
    for factor in (x, weight):
        factor[:, 77] = (1 + torch.rand(384)) * factor[:, 77].sign() * 1e30
    expected = (x.double() @ weight.double().T).float()
    assert expected.isinf().all()
    for result in each_result(product, x, weight, device):
        assert torch.equal(result, expected)


@products
def test_long_sums_of_one_sign_do_not_drift(product: Product, device: str) -> None:
    """Adding by truncation, as tensor cores do, would lose 1e-5 or more here."""
    x, weight = torch.rand(160, 8192), torch.rand(160, 8192)
    expected = x.double() @ weight.double().T
    for result in each_result(product, x, weight, device):
        assert_accurate(result, expected, 3e-6)
