"""The backward pass through bias, activation and gate, at sizes that cut its work in every way."""

from itertools import product

import pytest
import torch
from torch import Tensor

from support.calls import exact, ops, trainable
from support.memory import Layout, channels_last, contiguous, offset, poisoned, stepped
from support.reference import ACTIVATIONS
from support.targets import Target, assert_accurate

EVERYTHING = (True, True, True, True)


def expected_results(tensors: dict[str, Tensor], activation: str) -> list[Tensor]:
    wide = trainable(exact(tensors))
    result = ACTIVATIONS[activation](wide["value"]) * wide["up"]
    grads = torch.autograd.grad(result, [wide["value"], wide["up"]], wide["grad_output"])
    return [*grads, *(grad.transpose(0, 1).flatten(1).sum(1) for grad in grads)]


def check(
    tensors: dict[str, Tensor], activation: str, target: Target, wanted: tuple[bool, ...]
) -> tuple[Tensor, ...]:
    with poisoned(target.device):
        results = ops._epilogue_grad(**tensors, activation=activation, channel_dim=1, wanted=wanted)
    assert tuple(result is not None for result in results) == wanted
    for actual, expected in zip(results, expected_results(tensors, activation), strict=True):
        if actual is not None:
            assert_accurate(actual, expected, target.limit)
    return results


def arguments(target: Target, *shape: int, layout: Layout = contiguous) -> dict[str, Tensor]:
    return {name: layout(target.randn(*shape, scale=2)) for name in ("grad_output", "value", "up")}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation: str, target: Target) -> None:
    check(arguments(target, 20, 136), activation, target, EVERYTHING)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((1, 5000), contiguous),
        ((300, 2056), contiguous),
        ((300, 2056), offset),
        ((50_001, 7), contiguous),
        ((9, 20, 7, 7), contiguous),
        ((9, 20, 7, 7), channels_last),
        ((9, 20, 7, 7), stepped),
        ((2, 5, 60, 52), contiguous),
        ((3, 6, 4, 5, 6), channels_last),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_shapes(shape: tuple[int, ...], layout: Layout, device: str) -> None:
    target = Target(device)
    tensors = arguments(target, *shape, layout=layout)
    first, second = (check(tensors, "silu", target, EVERYTHING) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("activation", ["identity", "gelu"])
def test_every_subset_of_results(activation: str) -> None:
    target = Target("cpu")
    tensors = arguments(target, 70, 24)
    for wanted in product((False, True), repeat=4):
        check(tensors, activation, target, wanted)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_far_from_zero(activation: str, device: str) -> None:
    target = Target(device)
    tensors = arguments(target, 20, 136)
    sizes = torch.tensor([20, 100, 1e4, 1e15], device=device).repeat(34)
    for sign in (1, -1):
        value = (sign * sizes).expand(20, 136)
        results = ops._epilogue_grad(
            *(tensors | {"value": value}).values(), activation, 1, EVERYTHING
        )
        expected = expected_results(tensors | {"value": value}, activation)
        for pair in zip(results[:2], expected, strict=False):
            torch.testing.assert_close(pair[0].cpu().double(), pair[1], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": None}, "value: expected a tensor"),
        ({"up": None}, "up: expected a tensor"),
        ({"up": torch.ones(4, 5)}, "up: expected the shape of grad_output"),
        ({"value": torch.ones(4, 6).double()}, "value: expected the dtype of grad_output"),
        ({"channel_dim": 2}, "channel_dim: expected 0 to 1, got 2"),
    ],
)
def test_bad_arguments(change: dict[str, object], message: str) -> None:
    options = {"activation": "relu", "channel_dim": 1, "wanted": EVERYTHING}
    with pytest.raises(RuntimeError, match=message):
        ops._epilogue_grad(**{**arguments(Target("cpu"), 4, 6), **options, **change})
