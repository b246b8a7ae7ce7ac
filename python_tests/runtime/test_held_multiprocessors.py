"""Results stay right, and deterministic ones the same, while a kernel holds multiprocessors."""

import pytest
import torch
import torch.nn.functional as F

from support.layers import GEOMETRY, ops
from support.targets import assert_accurate

pytestmark = pytest.mark.gpu

STEPS = "v = rounded; sum v v float32; return v"


def images(*shape):
    return torch.randn(shape, device="cuda").bfloat16().to(memory_format=torch.channels_last)


def conv_passes(channels, filters, size, batch=48):
    x, weight = images(batch, channels, 40, 41), images(filters, channels, size, size)
    geometry = (GEOMETRY[0], [size // 2] * 2, *GEOMETRY[2:])
    leaves = [it.double().requires_grad_() for it in (x, weight)]
    exact = F.conv2d(*leaves, None, *geometry)
    grad = images(*exact.shape)
    exact_grads = torch.autograd.grad(exact, leaves, grad.double())

    def run():
        y = ops.conv(x, weight, None, *geometry)
        sums = ops._fused_conv(x, weight, None, None, *geometry, STEPS, [], "")[1]
        dx = ops.conv_input_grad(grad, weight, x.shape, *geometry)
        return y, sums, dx, ops.conv_weight_grad(x, grad, weight.shape, *geometry)

    return run, (exact.detach(), exact.detach().square().sum((0, 2, 3)), *exact_grads)


def product(dtype=torch.bfloat16):
    x, weight = (torch.randn(rows, 1032, device="cuda").to(dtype) for rows in (8200, 3000))
    return lambda: [ops.linear(x, weight)], [x.double() @ weight.double().T]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        product,
        lambda: product(torch.float32),
        lambda: conv_passes(64, 64, 3, batch=96),
        lambda: conv_passes(512, 256, 1),
    ],
    ids=["linear", "float32", "3x3", "1x1"],
)
def test_the_other_blocks_take_the_work(make, deterministic):
    from naiad.bench.holding import holding

    torch.backends.cudnn.deterministic = deterministic
    torch.use_deterministic_algorithms(deterministic)
    run, expected = make()
    alone = run()
    for held in (1, 16, 97):
        for result in run():
            result.fill_(torch.nan)  # The allocator hands this memory out again.
        del result
        with holding(held, patience_s=60):
            results = run()
        for result, first, exact in zip(results, alone, expected, strict=True):
            assert_accurate(result, exact, 1e-5 if alone[0].dtype == torch.float32 else 4e-3)
            assert torch.equal(result, first) or not deterministic
