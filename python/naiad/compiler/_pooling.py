"""Max pooling and its gradient as arithmetic on shifted copies, for which Inductor writes better
kernels than its own lowerings give.

It would store the pooling's operand first, and find each input's windows by clamped, indirect
indices. But inputs that are a stride apart have their windows at the same distance.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from naiad.compiler._graph import arguments, erase_unused, fake, is_channels_last, source
from naiad.compiler._interleaving import interleave
from naiad.compiler._support import objection
from naiad.compiler._tracing import splice

aten, prims = torch.ops.aten, torch.ops.prims

_MAX_COPIES = 9
_MAX_PHASES = 16


class _Axis:
    """Input `stride * step + phase` may be in window `step + shift`, for each of `shifts`."""

    def __init__(self, size: int, window: int, stride: int, padding: int) -> None:
        self.window, self.stride, self.padding = window, stride, padding
        self.size, self.steps = size, -(-size // stride)
        self.shifts = range(
            -((window - 1 - padding) // stride), (stride - 1 + padding) // stride + 1
        )

    def members(self, count: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """For each place in `count` windows, the input there and its own place.

        Padding repeats the nearest input. Under a mask, Inductor would load a normalisation's
        vectors again for each.
        """
        starts = torch.arange(count, dtype=torch.int32, device=device) * self.stride - self.padding
        for place in range(self.window):
            inputs = starts + place
            if place < self.padding:
                inputs = inputs.clamp_min(0)
            if (count - 1) * self.stride - self.padding + place >= self.size:
                inputs = inputs.clamp_max(self.size - 1)
            yield inputs, inputs - starts

    def windows(self, phase: int) -> list[tuple[int, int]]:
        """The shift of each window that holds an input of this phase, and its place there."""
        places = ((shift, phase + self.padding - self.stride * shift) for shift in self.shifts)
        return [(shift, place) for shift, place in places if 0 <= place < self.window]


def _maxima(
    x: Tensor, rectifies: bool, counts: Sequence[int], rows: _Axis, columns: _Axis
) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its place. As in ATen, the first of equals or the last NaN wins."""
    (first, offsets), *others = (
        (
            aten._unsafe_index(x.permute(0, 2, 3, 1), [None, row[:, None], column]),
            down[:, None, None] * columns.window + right[:, None],
        )
        for (row, down), (column, right) in itertools.product(
            rows.members(counts[0], x.device), columns.members(counts[1], x.device)
        )
    )
    # No value below 0 can then win, so the others need no `relu`.
    best = first.relu() if rectifies else first
    for value, place in others:
        is_better = (value > best) | (value != value)
        best, offsets = torch.where(is_better, value, best), torch.where(is_better, place, offsets)
    return best.permute(0, 3, 1, 2), offsets.to(torch.int8).permute(0, 3, 1, 2)


def _gradient(grad: Tensor, offsets: Tensor, rows: _Axis, columns: _Axis) -> Tensor:
    """`offsets` has each maximum's place in its window.

    A thread makes every phase of a step. With one each, instructions and not memory would bound it.
    """
    images, channels, height, width = grad.shape

    @functools.cache
    def shifted(down: int, right: int) -> list[Tensor]:
        pads = [0, 0, -right, columns.steps - width + right, -down, rows.steps - height + down]
        return [aten.constant_pad_nd(it.permute(0, 2, 3, 1), pads) for it in (grad, offsets)]

    def phase(row: int, column: int) -> Tensor:
        total = grad.new_zeros(images, rows.steps, columns.steps, channels, dtype=torch.float32)
        for (down, i), (right, j) in itertools.product(rows.windows(row), columns.windows(column)):
            values, places = shifted(down, right)
            total = torch.where(places == i * columns.window + j, total + values, total)
        return total.to(grad.dtype)

    phases = [phase(row, column) for row in range(rows.stride) for column in range(columns.stride)]
    whole = interleave(phases, rows.stride, columns.stride)
    return whole[:, : rows.size, : columns.size].permute(0, 3, 1, 2)


def _axes(x: Tensor, *geometry: Sequence[Any]) -> list[_Axis] | None:
    """From the window, stride, padding and dilation. None if the pooling stays as it is."""
    *numbers, dilation = x.shape[2:], *geometry
    is_fixed = all(isinstance(it, int) for it in itertools.chain(*numbers, dilation))
    if not is_fixed or max(dilation) > 1 or objection(x) or x.dim() != 4:
        return None
    return list(map(_Axis, *numbers)) if is_channels_last(x) else None


def pool_on_the_way(node: fx.Node) -> bool:
    """If only a max pooling reads `node`, spares its store and returns True."""
    pool, *others = node.users
    if others or pool.target is not prims._low_memory_max_pool_with_offsets.default:
        return False
    axes = _axes(fake(node), *fake(pool.args[1:5]))
    if axes is None or not 1 < axes[0].window * axes[1].window <= _MAX_COPIES:
        return False
    is_relu = node.target is aten.relu.default
    splice(
        pool, _maxima, source(node) if is_relu else node, is_relu, fake(pool)[0].shape[2:], *axes
    )
    erase_unused(pool)
    return True


def rewrite_pooling_gradients(graph: fx.Graph) -> None:
    target = aten.max_pool2d_with_indices_backward.default
    for node in graph.find_nodes(op="call_function", target=target):
        given = arguments(node)
        grad, indices = given["grad_output"], given["indices"]
        if indices.target is not prims._low_memory_max_pool_offsets_to_indices.default:
            continue
        _, window, _, *others = fake(indices.args)
        axes = _axes(fake(node), window, *others)
        if (
            axes
            and len(axes[0].shifts) * len(axes[1].shifts) <= _MAX_COPIES
            and axes[0].stride * axes[1].stride <= _MAX_PHASES
        ):
            splice(node, _gradient, grad, source(indices), *axes)
            erase_unused(node)
