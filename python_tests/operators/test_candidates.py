"""Seeded draws of geometry, layout and type, run on every candidate and not only on the best.

`NAIAD_TEST_DRAWS=FIRST:LAST` chooses other seeds.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from random import Random

import pytest
import torch
from torch import Tensor

from naiad._library import control
from support import memory, reference
from support.calls import Convolution, Tensors, exact, gated_proj, linear, ops
from support.targets import Target, assert_accurate, on_device, precisions

# The norm of fewer errors is left to chance.
FEWEST_RESULTS = 400
MOST_MULTIPLICATIONS = 3e8


@dataclass(frozen=True)
class Draw:
    """A seed on a device, and which of every `shares` candidates this test takes."""

    device: str
    seed: int
    share: int
    shares: int


def draws(on_cpu: int, on_gpu: int) -> list[object]:
    """Each candidate costs a GPU a compile, so it gets fewer draws, each shared among workers."""
    chosen = os.environ.get("NAIAD_TEST_DRAWS")
    return [
        on_device(device, Draw(device, seed, share, shares), name=f"{device}-{seed}-{share}")
        for device, count, shares in (("cpu", on_cpu, 1), ("cuda", on_gpu, 3))
        for seed in (range(*map(int, chosen.split(":"))) if chosen else range(count))
        for share in range(shares)
    ]


@pytest.fixture(autouse=True)
def _release_the_choice() -> Iterator[None]:
    yield
    control("force", candidate=None)


def check_candidates(
    run: Callable[[], tuple[Tensor, ...]], expected: list[Tensor], target: Target, case: Draw
) -> None:
    def check(candidate: int) -> int:
        """Gives the number of candidates."""
        control("force", candidate=candidate, sizes="varying" if case.seed % 7 < 2 else "fixed")
        with memory.poisoned(target.device):
            results = run()
        plan = control("last")
        assert (plan["origin"], plan["candidate"]) == ("forced", candidate)
        for pair in zip(results, expected, strict=True):
            assert_accurate(*pair, target.limit, f"{plan['config']} on {plan['problem']}")
        return len(plan["candidates"])

    for candidate in range(1 + case.share, check(0), case.shares):
        check(candidate)


def draw_target(draw: Random, device: str) -> Target:
    names = precisions(device)
    weights = [{"bfloat16": 4, "tf32": 3, "float64": 0.5}.get(name, 1.5) for name in names]
    return Target(device, draw.choices(names, weights)[0]).select()


def draw_size(draw: Random, least: int, most: int) -> int:
    """Half are multiples of 8, which the fastest kernels ask for."""
    size = round(math.exp(draw.uniform(math.log(least), math.log(most))))
    return size if draw.random() < 0.5 else -(-size // 8) * 8


def draw_layouts(draw: Random, tensors: Tensors, usual: memory.Layout) -> Tensors:
    def layout() -> memory.Layout:
        return usual if draw.random() < 0.75 else draw.choice(memory.LAYOUTS)

    return {name: layout()(tensor) for name, tensor in tensors.items()}


def draw_layer(draw: Random) -> Convolution:
    while True:
        axes = draw.choice([1, 2, 2, 2, 2, 3])
        groups, inputs, outputs = draw.choice(
            [
                (1, draw_size(draw, 16, 160), draw_size(draw, 16, 200)),
                (1, draw_size(draw, 16, 160), draw_size(draw, 16, 200)),
                (1, draw.randint(1, 6), draw_size(draw, 4, 80)),
                (draw.randint(2, 6), draw_size(draw, 2, 32), draw_size(draw, 2, 32)),
                (draw_size(draw, 8, 100), 1, draw.choice([1, 1, 2])),
            ]
        )

        def each_axis(*choices: int, axes: int = axes) -> tuple[int, ...]:
            values = [draw.choice(choices) for _ in range(axes)]
            return tuple(values if draw.random() < 0.3 else values[:1] * axes)

        image = [draw_size(draw, 3, (600, 48, 12)[axes - 1]) for _ in range(axes)]
        filter = each_axis(1, 1, 2, 3, 3, 3, 4, 5, 7)
        same = tuple(size // 2 for size in filter)
        layer = Convolution(
            (draw.randint(1, 6), groups * inputs, *image),
            groups * outputs,
            filter,
            stride=each_axis(1, 1, 1, 2, 2, 3),
            padding=draw.choice([same, each_axis(0, 0, 1, 2, 4)]),
            dilation=each_axis(1, 1, 1, 1, 2, 3),
            groups=groups,
        )
        smallest = min(map(math.prod, (layer.input, layer.weight, layer.output)))
        work = math.prod(layer.output) * math.prod(layer.weight[1:])
        if min(layer.output) > 0 and smallest >= FEWEST_RESULTS and work <= MOST_MULTIPLICATIONS:
            return layer


@pytest.mark.parametrize("case", draws(on_cpu=150, on_gpu=36))
def test_convolution(case: Draw) -> None:
    draw = Random(case.seed)
    layer, target = draw_layer(draw), draw_target(draw, case.device)
    forward = layer.forward(draw.choice(list(reference.ACTIVATIONS)), bias=draw.random() < 0.7)
    call = [forward, layer.input_grad(), layer.weight_grad()][case.seed % 3]
    usual = draw.choice([memory.contiguous, memory.channels_last])
    tensors = draw_layouts(draw, call.tensors(target), usual)
    check_candidates(lambda: (call.run(tensors),), [call.expected(tensors)], target, case)


@pytest.mark.parametrize("case", draws(on_cpu=2, on_gpu=4))
def test_aligned_planes_of_a_1x1_layer(case: Draw) -> None:
    """Other draws seldom give planes that TMA can read and store."""
    draw, target = Random(case.seed), Target(case.device, "bfloat16").select()
    shape = (draw.randint(2, 6), draw_size(draw, 64, 300), 8 * draw.randint(3, 6), 57)
    layer = Convolution(shape, draw_size(draw, 64, 300), (1, 1))
    call = layer.input_grad() if case.seed % 2 else layer.forward("silu", bias=True)
    tensors = call.tensors(target)
    # This seed plans for fixed sizes.
    fixed = replace(case, seed=2)
    check_candidates(lambda: (call.run(tensors),), [call.expected(tensors)], target, fixed)


def draw_product(draw: Random) -> tuple[int, int, int]:
    """Rows, columns and depth."""
    while True:
        rows = draw.choice([1, draw.randint(2, 16), draw_size(draw, 17, 700)])
        columns, depth = draw_size(draw, 24, 900), draw_size(draw, 8, 3000)
        if rows * columns >= FEWEST_RESULTS and rows * columns * depth <= MOST_MULTIPLICATIONS:
            return rows, columns, depth


@pytest.mark.parametrize("case", draws(on_cpu=80, on_gpu=14))
def test_linear_and_gated_proj(case: Draw) -> None:
    draw = Random(case.seed)
    (rows, columns, depth), target = draw_product(draw), draw_target(draw, case.device)
    activation = list(reference.ACTIVATIONS)[case.seed % 5]
    if case.seed % 2:
        biases = [name for name in ("b1", "b2") if draw.random() < 0.6]
        call = gated_proj((rows, depth), columns, activation, biases)
        products = [("w1", "b1"), ("w2", "b2")]
    else:
        call = linear((rows, depth), columns, activation, bias=draw.random() < 0.6)
        products = [("weight", "bias")]
    tensors = draw_layouts(draw, call.tensors(target), memory.contiguous)
    expected = [call.expected(tensors)]
    if draw.random() < 0.6:
        check_candidates(lambda: (call.run(tensors),), expected, target, case)
        return

    # As in training, where the products are written too.
    wide = exact(tensors)
    expected += [reference.linear(wide["x"], wide[w], wide.get(b)) for w, b in products]
    saving = getattr(ops, f"_{call.operator}_saving")
    check_candidates(lambda: saving(*call.positional(tensors)), expected, target, case)


@pytest.mark.parametrize("case", draws(on_cpu=40, on_gpu=6))
def test_products_of_the_backward_pass(case: Draw) -> None:
    draw = Random(case.seed)
    (rows, columns, depth), target = draw_product(draw), draw_target(draw, case.device)
    # Each product has that shape, so its sum runs along the layer's columns or rows.
    if case.seed % 2:
        operator, multiply = ops._linear_input_grad, torch.mm
        shapes = {"grad_output": (rows, depth), "weight": (depth, columns)}
    else:
        operator, multiply = ops._linear_weight_grad, lambda x, grad: grad.T @ x
        shapes = {"x": (depth, columns), "grad_output": (depth, rows)}
    tensors = {name: target.randn(*shape) for name, shape in shapes.items()}
    tensors = draw_layouts(draw, tensors, memory.contiguous)
    expected = multiply(*exact(tensors).values())
    check_candidates(lambda: (operator(**tensors),), [expected], target, case)
