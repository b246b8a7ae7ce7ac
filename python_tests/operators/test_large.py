"""Sizes that pass 2^31 elements, or 65,535 blocks along one axis of a grid."""

import os

import pytest
import torch

from support.calls import (
    Call,
    Convolution,
    assert_gradients,
    check_gradients,
    expected_gradients,
    gated_proj,
    linear,
    operator_of,
    trainable,
)
from support.memory import poisoned
from support.targets import Target, assert_accurate

GIB = 1 << 30


def require_memory(device: str, size: int) -> None:
    if device == "cpu" and not os.environ.get("NAIAD_TEST_LARGE"):
        pytest.skip("takes minutes on a CPU: set NAIAD_TEST_LARGE=1")
    if device == "cuda" and torch.cuda.mem_get_info()[0] < size:
        pytest.skip(f"needs {size // GIB} GiB of free GPU memory")


def check_first_and_last(call: Call, target: Target, samples: int) -> None:
    """Checks a call's two ends, both ways. The result's gradient is zero between them."""
    name, shape = next(iter(call.shapes.items()))
    others = Call(call.operator, {**call.shapes, name: ()}, call.options, call.depth)
    batch = torch.randn(shape, dtype=target.dtype, device=target.device)
    tensors = trainable(others.tensors(target) | {name: batch})
    ends = [*range(samples), *range(shape[0] - samples, shape[0])]
    small = tensors | {name: batch[ends]}

    with poisoned(target.device):
        result = call.run(tensors)
    result_ends = result.detach()[ends]
    assert_accurate(result_ends, call.expected(small), target.limit)

    grad, grad_ends = torch.zeros_like(result), target.randn(*result_ends.shape)
    grad[:samples], grad[-samples:] = grad_ends.chunk(2)
    with poisoned(target.device):
        of_batch, *of_others = torch.autograd.grad(result, list(tensors.values()), grad)
    expected = expected_gradients(call, small, result_ends, grad_ends)
    assert_gradients(call, target, [of_batch[ends], *of_others], expected)
    assert not of_batch[samples:-samples].any()


@pytest.mark.parametrize(
    ("call", "gib"),
    [
        (gated_proj((65_600, 64), 32_768), 28),
        (Convolution((8_200, 16, 128, 128), 8, 3, stride=2, padding=1).forward(), 12),
    ],
    ids=["gated_proj", "conv"],
)
def test_more_than_2_to_the_31_elements(call: Call, gib: int, device: str) -> None:
    require_memory(device, gib * GIB)
    try:
        check_first_and_last(call, Target(device, "bfloat16"), samples=2)
    finally:
        torch.cuda.empty_cache()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "call",
    [Convolution((70_000, 3, 4, 4), 8, 3, padding=1).forward(), linear((8_400_000, 4), 8)],
    ids=operator_of,
)
def test_a_very_large_batch(call: Call, precision: str, device: str) -> None:
    check_first_and_last(call, Target(device, precision), samples=16)


def test_a_sum_over_a_very_large_batch(device: str) -> None:
    check_gradients(Convolution((70_000, 3, 4, 4), 8, 3).forward(), Target(device))


@pytest.mark.parametrize("call", [Convolution((2, 8, 6, 8), 16, 3).forward(), linear((2, 64), 96)])
def test_a_small_view_that_spans_2_to_the_31_elements(call: Call, device: str) -> None:
    """On a CPU only the pages that are touched take memory."""
    if device == "cuda":
        require_memory(device, 5 * GIB)
    target = Target(device, "bfloat16")
    tensors = call.tensors(target)
    name, dense = next(iter(tensors.items()))
    strides = (2**31 + 8, *dense.stride()[1:])
    spread = dense.new_empty_strided(dense.shape, strides).copy_(dense)
    assert_accurate(call.run(tensors | {name: spread}), call.expected(tensors), target.limit)
    del spread
    torch.cuda.empty_cache()
