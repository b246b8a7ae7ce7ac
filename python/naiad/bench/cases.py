"""For each kind of row: its random inputs, and how Naiad and each peer compute it."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from naiad.bench.norm_passes import NORM_PASSES, NormPass
from naiad.bench.rows import MATHS, Row
from naiad.bench.shapes import Conv, Product

Call = Callable[[], Any]
Binder = Callable[..., Call]
"""Takes one set of inputs, does what is not to be timed, and returns the call to time."""

PEERS = ("cudnn", "cublas", "eager", "merged", "compiled", "liger")


@dataclass(frozen=True)
class Case:
    """One computation, done in several ways."""

    draw: Callable[[], tuple[Tensor, ...]]
    """Makes a fresh set of the tensors that are read."""
    naiad: Binder
    peers: dict[str, Binder]
    """The first is plain PyTorch, which on float64 inputs is also the reference."""
    to_torch_order: Callable[[Tensor], Tensor] = lambda result: result
    """Lays Naiad's result out like the peers'."""


def build(row: Row, device: torch.device) -> Case:
    """Returns the case that a row measures."""
    random = partial(_random, dtype=MATHS[row.math].dtype, device=device)
    library = "eager" if device.type == "cpu" else "cudnn" if row.layout else "cublas"
    if isinstance(row.shape, Conv) and row.suite == "norm":
        return _norm_pass(row.shape, row.layout, NORM_PASSES[row.pass_], random, device)
    if isinstance(row.shape, Conv):
        return _conv(row.shape, row.layout, row.pass_, random, library)
    assert row.shape is not None
    match row.suite:
        case "linear":
            return _linear(row.shape, random, library)
        case "linear_backward":
            return _linear_backward(row.shape, row.pass_, random, library)
        case "gated_proj":
            return _gated_proj(row.shape, random, device)
        case _:
            return _gated_mlp(row.shape, random)


def _random(
    shape: Sequence[int], terms: int = 1, channels_last: bool = False, **options: Any
) -> Tensor:
    """Normal values, scaled so that a sum of `terms` products stays near 1."""
    if channels_last:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        options["memory_format"] = formats[len(shape)]
    return torch.empty(shape, **options).normal_(std=terms**-0.5)


def _direct(function: Callable[..., Any], *constants: Any) -> Binder:
    return lambda *inputs: partial(function, *inputs, *constants)


def _conv(shape: Conv, layout: str, pass_: str, random: Callable[..., Tensor], peer: str) -> Case:
    random = partial(random, channels_last=layout == "nhwc")
    data = partial(random, shape.input_shape)
    weight = partial(random, shape.weight_shape, math.prod(shape.weight_shape[1:]))
    gradient = partial(random, shape.output_shape)
    geometry = (shape.stride, shape.padding, shape.dilation, shape.groups)
    ops = torch.ops.triton

    def backward(gradient: Tensor, data: Tensor, weight: Tensor, index: int) -> Tensor:
        mask = [index == 0, index == 1, False]
        return torch.ops.aten.convolution_backward.default(
            gradient, data, weight, None, *geometry[:3], False, [0], shape.groups, mask
        )[index]

    # `torch.nn.grad` passes an expanded stand-in for the tensor that is not read, which cuDNN's
    # wrapper copies on every call. A real tensor spares the peer that, as training does.
    if pass_ == "fprop":
        draws = (data, weight)
        naiad = _direct(ops.conv.default, None, *geometry)
        plain = _direct(getattr(F, f"conv{len(shape.size)}d"), None, *geometry)
    elif pass_ == "bprop":
        draws, unread = (gradient, weight), data()
        naiad = _direct(ops.conv_input_grad.default, shape.input_shape, *geometry)
        plain = lambda dy, w: partial(backward, dy, unread.to(w.dtype), w, 0)  # noqa: E731
    else:
        draws, unread = (data, gradient), weight()
        naiad = _direct(ops.conv_weight_grad.default, shape.weight_shape, *geometry)
        plain = lambda x, dy: partial(backward, dy, x, unread.to(x.dtype), 1)  # noqa: E731

    def draw() -> tuple[Tensor, ...]:
        return tuple(make() for make in draws)

    if layout != "crsk":
        return Case(draw, naiad, {peer: plain})
    steps = (*shape.stride, *shape.padding)
    if pass_ == "wgrad":
        naiad = _direct(ops.conv_wgrad.default, None, *shape.kernel, *steps)
        return Case(draw, naiad, {peer: plain}, lambda crsk: crsk.permute(3, 0, 1, 2))
    if pass_ == "fprop":
        bind = _direct(ops.conv_fprop.default, None, *steps)
    else:
        bind = _direct(ops.conv_bprop.default, None, *shape.size, *steps)
    return Case(draw, lambda x, w: bind(x, w.permute(1, 2, 3, 0).contiguous()), {peer: plain})


def _norm_pass(
    shape: Conv, layout: str, work: NormPass, random: Callable[..., Tensor], device: torch.device
) -> Case:
    tensor = partial(random, shape.output_shape, channels_last=layout == "nhwc")
    vector = partial(random, [shape.out_channels, *[1] * len(shape.size)])
    draws = [tensor] * work.tensors + [vector] * work.vectors

    def naiad(z: Tensor, *loads: Tensor) -> Call:
        return partial(torch.ops.triton._pointwise.default, z, 1, work.steps, loads)

    peers = {"eager": _direct(work.plain)}
    if device.type == "cuda":
        # Earlier rows' shapes would count against the limit on recompiling.
        torch.compiler.reset()
        peers["compiled"] = _direct(torch.compile(work.plain, dynamic=False, fullgraph=True))
    return Case(lambda: tuple(draw() for draw in draws), naiad, peers)


def _factors(shape: Product, random: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """The input, and the weights stacked in one tensor."""
    weights = random([shape.weights * shape.out_features, shape.in_features], shape.in_features)
    return random([shape.rows, shape.in_features]), weights


def _linear(shape: Product, random: Callable[..., Tensor], peer: str) -> Case:
    return Case(
        lambda: (*_factors(shape, random), random([shape.out_features])),
        _direct(torch.ops.triton.linear.default),
        {peer: _direct(F.linear)},
    )


def _linear_backward(shape: Product, pass_: str, random: Callable[..., Tensor], peer: str) -> Case:
    # The factor whose gradient is taken is not read, so one serves every set of inputs.
    x, weight = _factors(shape, random)
    unread, read = (weight, x) if pass_ == "wgrad" else (x, weight)
    scale = 1 if pass_ == "wgrad" else shape.in_features
    draws = [partial(random, read.shape, scale), partial(random, [shape.rows, shape.out_features])]

    def bind(linear: Callable[..., Tensor], other: Tensor, gradient: Tensor) -> Call:
        wanted = unread.to(other.dtype).detach().requires_grad_()
        output = linear(other, wanted) if pass_ == "wgrad" else linear(wanted, other)
        return partial(torch.autograd.grad, output, wanted, gradient, retain_graph=True)

    return Case(
        lambda: tuple(draw() for draw in draws),
        partial(bind, torch.ops.triton.linear.default),
        {peer: partial(bind, F.linear)},
    )


def _eager_gate(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    return F.silu(F.linear(x, w1)) * F.linear(x, w2)


def _gate_halves(products: Tensor) -> Tensor:
    gate, up = products.chunk(2, dim=-1)
    return F.silu(gate) * up


def _gated_proj(shape: Product, random: Callable[..., Tensor], device: torch.device) -> Case:
    compiled: dict[Callable[..., Tensor], Callable[..., Tensor]] = {}

    def compile_once(function: Callable[..., Tensor], mode: str) -> Callable[..., Tensor]:
        if not compiled:
            # Earlier rows' shapes would count against the limit on recompiling.
            torch.compiler.reset()
        if function not in compiled:
            compiled[function] = torch.compile(function, mode=mode, dynamic=False, fullgraph=True)
        return compiled[function]

    def split(function: Callable[..., Tensor], x: Tensor, stacked: Tensor) -> Call:
        return partial(function, x, *(half.detach() for half in stacked.chunk(2)))

    def merged(x: Tensor, stacked: Tensor) -> Call:
        gate = compile_once(_gate_halves, "default")
        return lambda: gate(F.linear(x, stacked))

    def autotuned(x: Tensor, stacked: Tensor) -> Call:
        return split(compile_once(_eager_gate, "max-autotune-no-cudagraphs"), x, stacked)

    def liger(x: Tensor, stacked: Tensor) -> Call:
        fused = importlib.import_module("liger_kernel.ops.mlp").gemm_swiglu
        return split(lambda *inputs: fused(*inputs, 1.0, False)[0][0], x[None], stacked)

    peers: dict[str, Binder] = {"eager": partial(split, _eager_gate)}
    if device.type == "cuda":
        peers |= {"merged": merged, "compiled": autotuned}
        if importlib.util.find_spec("liger_kernel"):
            peers["liger"] = liger
    naiad = partial(split, torch.ops.triton.gated_proj.default)
    return Case(partial(_factors, shape, random), naiad, peers)


def _gated_mlp(shape: Product, random: Callable[..., Tensor]) -> Case:
    def draw() -> tuple[Tensor, ...]:
        x, stacked = _factors(shape, random)
        down = random([shape.in_features, shape.out_features], shape.out_features)
        return x, *stacked.chunk(2), down, random(x.shape)

    def bind(gate: Callable[..., Tensor], linear: Callable[..., Tensor], *inputs: Tensor) -> Call:
        x, w1, w2, down = leaves = [tensor.detach().requires_grad_() for tensor in inputs[:4]]
        return lambda: torch.autograd.grad(linear(gate(x, w1, w2), down), leaves, inputs[4])

    naiad = partial(bind, torch.ops.triton.gated_proj.default, torch.ops.triton.linear.default)
    return Case(draw, naiad, {"eager": partial(bind, _eager_gate, F.linear)})
