"""Moves RMS normalisation of a few rows into the products that read it, to spare a launch."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from naiad.compiler import _log
from naiad.compiler._graph import (
    RESHAPES,
    Editor,
    arguments,
    erase_unused,
    fake,
    is_in_memory,
    is_tensor,
    mutates,
    readers,
    same,
    same_sizes,
    source,
)
from naiad.compiler._regions import Place
from naiad.compiler._support import FLOATS

aten, prims, triton = torch.ops.aten, torch.ops.prims, torch.ops.triton

_PRODUCTS = (triton.linear.default, triton._fused_linear.default)
# `MOST_ROWS` in `src/ops/rms_norm.rs`.
_MOST_ROWS = 4
DEVICES = {"cuda"}


@dataclass
class _RowNorm:
    x: fx.Node
    eps: float
    scale: fx.Node | None
    # The first node that reads all of `x`.
    squares: fx.Node


def _uncast(node: Any) -> Any:
    """The value before changes of its type, which at most round it."""
    while _is(node, prims.convert_element_type.default):
        if fake(node).dtype not in FLOATS or fake(source(node)).dtype not in FLOATS:
            break
        node = source(node)
    return node


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in targets


def _factors(node: Any, levels: int = 2) -> list[Any]:
    node = _uncast(node)
    if not (levels and _is(node, aten.mul.Tensor)):
        return [node]
    return [it for part in node.args for it in _factors(part, levels - 1)]


def _norm_with(inverse_root: fx.Node) -> _RowNorm | None:
    """Reads `rsqrt(mean(x ** 2, -1, keepdim=True) + eps)`."""
    padded = _uncast(source(inverse_root))
    if not _is(padded, aten.add.Tensor, aten.add.Scalar) or arguments(padded)["alpha"] != 1:
        return None
    mean, eps = _uncast(padded.args[0]), padded.args[1]
    if not (_is(mean, aten.mean.dim) and isinstance(eps, int | float) and 0 <= eps < math.inf):
        return None
    given, squares = arguments(mean), _uncast(source(mean))
    if given["dim"] not in ([-1], [fake(mean).dim() - 1]) or not given["keepdim"]:
        return None
    is_power = _is(squares, aten.pow.Tensor_Scalar) and squares.args[1] == 2
    is_product = _is(squares, aten.mul.Tensor) and squares.args[0] is squares.args[1]
    return (
        _RowNorm(_uncast(source(squares)), eps, None, squares) if is_power or is_product else None
    )


def _norm_of(normalised: fx.Node) -> _RowNorm | None:
    factors = _factors(normalised)
    roots = [it for it in factors if _is(it, aten.rsqrt.default)]
    norm = _norm_with(roots[0]) if len(roots) == 1 else None
    if norm is None or norm.x not in factors or len(factors) > 3:
        return None
    factors.remove(roots[0])
    factors.remove(norm.x)
    result = fake(normalised)
    for node, shape in zip((norm.x, *factors), (result.shape, result.shape[-1:]), strict=False):
        if not (is_tensor(node) and same_sizes(fake(node).shape, shape)):
            return None
        if (fake(node).dtype, fake(node).device) != (result.dtype, result.device):
            return None
    norm.scale = factors[0] if factors else None
    return norm


def _unshaped(node: fx.Node) -> fx.Node:
    """The tensor whose rows these are."""
    while node.target in RESHAPES and same_sizes(
        fake(node).shape[-1:], fake(source(node)).shape[-1:]
    ):
        node = source(node)
    return node


def _can_take(product: fx.Node, normalised: fx.Node) -> bool:
    if product.target not in _PRODUCTS:
        return False
    given = arguments(product)
    weights = fake([it for it in (given["weight"], given.get("up_weight")) if it])
    others = [it for it in product.all_input_nodes if it is not given["x"]]
    return (
        _unshaped(given["x"]) is normalised
        and given.get("activation", "identity") == "identity"
        and not given.get("residual")
        and given.get("rms_eps") is None
        and all(same(weight.stride(1), 1) for weight in weights)
        and all(_unshaped(it) is not normalised for it in others)
    )


def _take(product: fx.Node, norm: _RowNorm) -> None:
    editor, given = Editor(product), arguments(product)
    x = editor.reshape(norm.x, fake(given["x"]).shape)
    operands = given["weight"], given["bias"], given.get("up_weight"), given.get("up_bias")
    steps = given.get("steps", "y = value; return y"), given.get("tensors", [])
    call = editor.call(
        triton._fused_linear.default, x, *operands, *steps, float(norm.eps), norm.scale
    )
    _log.info(f"moved the RMS normalisation of {norm.x.name} into {call.name}")
    is_plain = product.target is triton.linear.default
    product.replace_all_uses_with(editor.call(operator.getitem, call, 0) if is_plain else call)
    erase_unused(product)


def _gains(x: torch.Tensor) -> bool:
    """Elsewhere each product would run the normalisation again."""
    is_few = statically_known_true(x.numel() <= _MOST_ROWS * x.shape[-1])
    return x.device.type in DEVICES and is_few and same(x.stride(-1), 1)


def take_row_norms(graph: fx.Graph) -> None:
    mutations = [node for node in graph.nodes if mutates(node)]
    inputs = (_unshaped(source(node)) for node in graph.nodes if node.target in _PRODUCTS)
    for normalised in dict.fromkeys(inputs):
        norm, products = _norm_of(normalised), list(dict.fromkeys(readers(normalised)))
        if not (norm and _gains(fake(norm.x)) and is_in_memory(norm.x)):
            continue
        if all(
            _can_take(it, normalised) and Place(it, mutations).sees_same_memory(norm.squares)
            for it in products
        ):
            for product in products:
                _take(product, norm)
