"""The internal operators that run any steps: their tensors' types and layouts, and results."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from support.calls import ops
from support.memory import LAYOUTS, Layout, channels_last, contiguous, poisoned
from support.targets import Target, assert_accurate

STEPS = """z = rounded; r = load; c = load_channel; i = load_image; y = mul z c; y = add y r;
    y = add y i; store z float64; sum y float32; return y; sum_image z r float64"""
GEOMETRY = ([1], [1], [1], 1)
PLAIN = "x = value; return x"


def loads(target: Target, result: Tensor, channel_dim: int, images: int) -> list[Tensor]:
    """Each of another type, and the vectors in shapes of their own."""
    channels = result.shape[channel_dim]
    by_channel = target.randn(channels, 2).double()[:, :1]
    return [target.randn(*result.shape), by_channel, target.randn(images * channels).bfloat16()]


def check(
    results: list[Tensor], value: Tensor, tensors: list[Tensor], channel_dim: int, target: Target
) -> None:
    """`value` is the exact one."""
    channels = value.shape[channel_dim]
    images = tensors[2].numel() // channels

    def by_image(tensor: Tensor) -> Tensor:
        pixels = value.numel() // max(images * channels, 1)
        return tensor.double().movedim(channel_dim, -1).reshape(images, pixels, channels)

    y, z, sums, image_sums = results
    assert [it.dtype for it in results] == [target.dtype, z.double().dtype, torch.float32, z.dtype]
    assert_accurate(z, value, target.limit)
    z, residual = by_image(z), by_image(tensors[0])
    expected = z * tensors[1].flatten() + residual + tensors[2].view(images, 1, channels)
    assert_accurate(by_image(y), expected, target.limit)
    assert_accurate(sums, expected.sum((0, 1)), 1e-5)
    assert_accurate(image_sums, (z * residual).sum(1), 1e-6)


def among_more_channels(layout: Layout, more: int) -> Layout:
    def place(tensor: Tensor) -> Tensor:
        margin = tensor.new_full((tensor.shape[0], more, *tensor.shape[2:]), torch.nan)
        return layout(torch.cat([margin, tensor], 1))[:, more:]

    return place


SLICES = [among_more_channels(it, more) for it in (contiguous, channels_last) for more in (8, 3)]


@pytest.mark.parametrize("layout", [contiguous, channels_last], ids=lambda it: it.__name__)
@pytest.mark.parametrize(
    "shape", [(6, 16), (3, 16, 8), (3, 1, 4, 6), (2, 8, 1, 1), (2, 8, 2, 3, 4)]
)
def test_pointwise_on_any_strides(shape: tuple[int, ...], layout: Layout, device: str) -> None:
    target = Target(device, "bfloat16")
    like = layout(target.randn(*shape))
    first, *vectors = loads(target, like, 1, shape[0] if len(shape) > 2 else 1)
    for place in [*LAYOUTS, *SLICES]:
        with poisoned(device):
            results = ops._pointwise(like, 1, STEPS, [place(first), *vectors])
            moved = ops._pointwise(place(like), 1, STEPS, [first, *vectors])
        check(results, like, [first, *vectors], 1, target)
        check(moved, like, [first, *vectors], 1, target)
        assert layout(results[0]).data_ptr() == results[0].data_ptr()


@pytest.mark.parametrize("layout", [contiguous, channels_last], ids=lambda it: it.__name__)
@pytest.mark.parametrize("math", ["bfloat16", "float32"])
def test_pointwise_in_place(layout: Layout, math: str, device: str) -> None:
    target = Target(device, math)
    steps = "x = value; r = load; i = load_image; y = mul x i; y = add y r; y = mul y x; return y"
    x, residual = (layout(target.randn(3, 24, 33, 35)) for _ in range(2))
    scales = target.randn(3, 24, 1, 1)
    for _ in range(2):
        expected = (x.double() * scales + residual) * x
        assert ops._pointwise_(x, 1, steps, [residual, scales]) is None
        assert_accurate(x, expected, target.limit)
    with pytest.raises(RuntimeError, match="tensors: expected memory apart from that of x"):
        ops._pointwise_(x, 1, steps, [x, scales])
    assert_accurate(x, expected, target.limit)


@pytest.mark.parametrize(("shape", "images"), [((24,), 1), ((3, 2, 5, 24), 3), ((3, 0, 24), 3)])
def test_pointwise_with_channels_in_the_last_dimension(
    shape: tuple[int, ...], images: int, device: str
) -> None:
    target = Target(device)
    like = target.randn(*shape)
    tensors = loads(target, like, -1, images)
    with poisoned(device):
        check(ops._pointwise(like, len(shape) - 1, STEPS, tensors), like, tensors, -1, target)


@pytest.mark.parametrize("layout", [contiguous, channels_last], ids=lambda it: it.__name__)
@pytest.mark.parametrize("image", [(9,), (5, 6)], ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_convolution(backward: bool, image: tuple[int, ...], layout: Layout, device: str) -> None:
    target = Target(device).select()
    source, weight = layout(target.randn(3, 8, *image)), target.randn(8, 8, *[3] * len(image))
    scale, bias = target.randn(3, 8), None if backward else target.randn(8)
    loaded = (source.double() * scale.view(3, 8, *[1] * len(image))).exp()
    function = getattr(F, f"conv{'_transpose' * backward}{len(image)}d")
    value = function(loaded, weight.double(), None if backward else bias.double(), 1, 1)
    tensors = loads(target, value, 1, 3)
    size = source.shape if backward else None
    prologue = "x = rounded; s = load_image; x = mul x s; x = exp x; return x", [scale]
    with poisoned(device):
        results = ops._fused_conv(source, weight, bias, size, *GEOMETRY, STEPS, tensors, *prologue)
    check(results, value, tensors, 1, target)
    assert results[0].stride() == source.stride()


def test_a_gate(device: str) -> None:
    target = Target(device).select()
    x, weight, up = target.randn(2, 5, 24), target.randn(24, 16).T, target.randn(16, 24)
    bias = target.randn(16)
    steps = "x = value; u = up; store u; y = sub x u; return y"
    difference, stored = ops._fused_linear(x, weight, None, up, bias, steps, [])
    expected = F.linear(x.double(), up.double(), bias.double())
    assert_accurate(stored, expected, target.limit)
    assert_accurate(difference, F.linear(x.double(), weight.double()) - expected, target.limit)


@pytest.mark.parametrize(("rows", "depth"), [(1, 4096), (3, 77), (4, 4096), (9, 77), (2, 1)])
def test_a_product_that_normalises_its_rows(rows: int, depth: int, target: Target) -> None:
    """The kernel does it for few rows. For the rest PyTorch does, and rounds once more."""
    x, weight, bias = target.randn(rows, depth), target.randn(400, depth), target.randn(400)
    scales = None, target.randn(depth), target.randn(depth + 1)[1:], target.randn(depth, 2)[:, 0]
    for scale, factor in itertools.product(scales, (weight, weight.T.contiguous().T)):
        with poisoned(target.device):
            [y] = ops._fused_linear(x, factor, bias, None, None, PLAIN, [], 0.25, scale)
        exact = F.rms_norm(x.double(), [depth], None if scale is None else scale.double(), 0.25)
        assert_accurate(y, F.linear(exact, weight.double(), bias.double()), target.limit)


@pytest.mark.parametrize(("images", "depth"), [(3, 24), (3, 0), (0, 24)])
def test_products_with_and_without_elements(images: int, depth: int, device: str) -> None:
    target = Target(device).select()
    x, weight, bias = target.randn(images, 5, depth), target.randn(16, depth), target.randn(16)
    value = F.linear(x.double(), weight.double(), bias.double())
    rows, pixels = loads(target, value, -1, 1), loads(target, value.mT, 1, images)
    geometry = ([1], [0], [1], 1)
    with poisoned(device):
        product = ops._fused_linear(x, weight, bias, None, None, STEPS, rows)
        conv = ops._fused_conv(x.mT, weight[..., None], bias, None, *geometry, STEPS, pixels)
    check(product, value, rows, -1, target)
    check(conv, value.mT, pixels, 1, target)


@pytest.mark.parametrize("layout", [contiguous, channels_last], ids=lambda it: it.__name__)
@pytest.mark.parametrize("image", [(9,), (5, 7)], ids=str)
def test_symbolic_shapes_are_the_real_ones(image: tuple[int, ...], layout: Layout) -> None:
    def run(x: Tensor, weight: Tensor, *tensors: Tensor) -> list[Tensor]:
        results = ops._fused_conv(x, weight, None, None, *GEOMETRY, STEPS, tensors)
        return results + ops._pointwise(results[0], 1, STEPS, tensors)

    x, weight = layout(torch.randn(2, 8, *image)), torch.randn(8, 8, *[3] * len(image))
    arguments = x, weight, *loads(Target("cpu"), x, 1, 2)
    traced = make_fx(run, tracing_mode="symbolic")(*arguments).graph.output_node().args[0]
    for node, real in zip(traced, run(*arguments), strict=True):
        fake = node.meta["val"]
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


X, WEIGHT = torch.ones(2, 4, 3), torch.ones(4, 4, 3)
SCALED = "x = value; s = load_channel; x = mul x s; return x"


def convolve(*arguments: Any) -> None:
    ops._fused_conv(X, WEIGHT, None, None, *GEOMETRY, *arguments)


def normalise(*arguments: Any) -> None:
    ops._fused_linear(X, WEIGHT[0], None, None, None, PLAIN, [], *arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops._pointwise(X, 0, SCALED, [X]), "channel_dim: expected 1 or the last"),
        (lambda: ops._pointwise(X, 1, SCALED, []), "tensors: expected 1 tensors, one for each"),
        (lambda: ops._pointwise(X, 1, SCALED, [X]), "tensors: expected 4 values"),
        (lambda: ops._pointwise(X, 1, SCALED, [X.long()]), "tensors: expected float16"),
        (lambda: ops._pointwise(X, 1, SCALED, [X.to("meta")]), "expected the device of like"),
        (lambda: ops._pointwise(X, 1, "x = load; return x", [X[0]]), "the shape of the result"),
        (lambda: ops._pointwise_(X[:, ::2], 1, PLAIN, []), "x: expected a dense tensor"),
        (lambda: ops._pointwise_(X, 1, "x = value; sum x; return x", []), "store or sum"),
        (lambda: ops._pointwise(X, 1, "x = up; return x", []), "steps with no `up`"),
        (lambda: ops._pointwise(X, 1, SCALED, [X.clone().requires_grad_()]), "no derivatives"),
        (lambda: convolve("x = value; return x; sum x", []), "`rounded` before sums"),
        (lambda: convolve("x = value; return x", [], "x = valve", []), "load_steps: expected"),
        (lambda: convolve("x = value; return x", [], SCALED, [X]), "load_tensors: expected 4"),
        (lambda: normalise(-1.0), "rms_eps: expected a finite number"),
        (lambda: normalise(None, X[0, 0]), "rms_weight: expected none"),
        (lambda: normalise(0.1, X[0, 0, 1:]), "rms_weight: expected the shape of a row of x"),
        (lambda: normalise(0.1, X[0, 0].half()), "rms_weight: expected the dtype of x"),
    ],
)
def test_bad_arguments(call: Callable[[], None], message: str) -> None:
    with pytest.raises(RuntimeError, match=message):
        call()
