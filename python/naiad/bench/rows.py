"""Which rows there are, and which of them a run measures."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from math import prod

import torch

from naiad.bench.norm_passes import NORM_PASSES
from naiad.bench.shapes import Conv, Shape


@dataclass(frozen=True)
class Math:
    """A kind of arithmetic."""

    dtype: torch.dtype
    tolerance: float
    h100_rate: float
    """Operations per second that an H100 SXM sustains."""


MATHS = {
    # Six bfloat16 products make one of float32, in half the time that CUDA cores take.
    "fp32": Math(torch.float32, 1e-5, 800e12 / 6),
    "tf32": Math(torch.float32, 5e-4, 400e12),
    "bf16": Math(torch.bfloat16, 4e-3, 800e12),
    "fp16": Math(torch.float16, 5e-4, 800e12),
}
LAYOUTS = ("nchw", "nhwc", "crsk")
_H100_BANDWIDTH = 3.25e12
_TRAINING_ROWS = 1024


@dataclass(frozen=True)
class Suite:
    """A list of shapes, and how it is measured unless a filter asks otherwise."""

    shapes: str
    passes: tuple[str, ...]
    gpu_maths: tuple[str, ...]
    cpu_maths: tuple[str, ...]


_CONV_PASSES = ("fprop", "bprop", "wgrad")
SUITES = {
    "conv": Suite("conv", _CONV_PASSES, ("tf32", "bf16"), ("fp32",)),
    "conv_general": Suite("conv_general", _CONV_PASSES, ("tf32", "bf16"), ("fp32",)),
    "gated_proj": Suite("gated_proj", ("forward",), ("bf16",), ("bf16",)),
    "linear": Suite("linear", ("forward",), ("fp32", "tf32", "bf16"), ("fp32",)),
    "linear_backward": Suite("linear", ("bprop", "wgrad"), ("tf32", "bf16"), ("fp32",)),
    "gated_mlp": Suite("gated_proj", ("training",), ("bf16",), ("fp32",)),
    "norm": Suite("conv", tuple(NORM_PASSES), ("bf16",), ("fp32",)),
}
DEFAULT_SUITES = ("conv", "conv_general", "gated_proj", "linear")


@dataclass(frozen=True)
class Row:
    """One measurement."""

    suite: str
    name: str
    math: str
    layout: str
    pass_: str
    shape: Shape | None = None
    """Absent for a whole model."""
    held: int = 0
    """The multiprocessors that another kernel holds meanwhile."""

    def __str__(self) -> str:
        return f"{self.name:<20} {self.math} {self.layout:<4} {self.shown_pass:<7}"

    @property
    def shown_pass(self) -> str:
        """As in the table."""
        return f"{self.pass_}-held-{self.held}" if self.held else self.pass_

    def h100_floor_us(self) -> float | None:
        """The larger of the times to move each tensor once and to do the arithmetic."""
        if self.shape is None or self.suite == "gated_mlp":
            return None
        math = MATHS[self.math]
        if self.suite == "norm" and isinstance(self.shape, Conv):
            elements = NORM_PASSES[self.pass_].trips * prod(self.shape.output_shape)
            return 1e6 * elements * math.dtype.itemsize / _H100_BANDWIDTH
        memory = self.shape.elements * math.dtype.itemsize / _H100_BANDWIDTH
        return 1e6 * max(memory, self.shape.operations / math.h100_rate)


@dataclass(frozen=True)
class Filters:
    """What the user asked for. An empty list leaves the default."""

    suites: Sequence[str] = ()
    names: Sequence[str] = ()
    maths: Sequence[str] = ()
    layouts: Sequence[str] = ()
    passes: Sequence[str] = ()
    own_shapes: bool = False
    """The shapes are the user's, so none is dropped for being like another."""

    def admit(self, row: Row) -> bool:
        """Whether a row passes every filter."""
        # Products have no layout, so a layout hides them unless their suite is named.
        layouts = [*self.layouts, ""] if self.suites else self.layouts
        return (
            (not self.names or any(fnmatchcase(row.name, pattern) for pattern in self.names))
            and (not self.maths or row.math in self.maths)
            and (not self.layouts or row.layout in layouts)
            and (not self.passes or row.pass_ in self.passes)
        )


def _layouts(suite: str, shape: Shape, math: str, filters: Filters, on_gpu: bool) -> Iterator[str]:
    if not isinstance(shape, Conv):
        yield ""
        return
    yield "nchw"
    narrow = MATHS[math].dtype.itemsize == 2
    asked = "nhwc" in filters.layouts and (bool(filters.maths) or not on_gpu)
    if len(shape.size) > 1 and (asked or (narrow and on_gpu)):
        yield "nhwc"
    if (
        "crsk" in filters.layouts
        and suite != "norm"
        and shape.groups == 1
        and shape.dilation == [1, 1]
    ):
        yield "crsk"


def _shapes(suite: str, listed: list[Shape], filters: Filters, on_gpu: bool) -> list[Shape]:
    if suite == "gated_mlp" and not filters.names:
        listed = [s for s in listed if isinstance(s, Conv) or s.rows >= _TRAINING_ROWS]
    if on_gpu:
        return listed
    cut = [shape.cut_for_cpu() for shape in listed]
    if filters.names or filters.own_shapes:
        return cut
    # Shapes that differed only in their rows are now one.
    sizes = [dataclasses.replace(shape, name="") for shape in cut]
    return [shape for index, shape in enumerate(cut) if sizes[index] not in sizes[:index]]


def select(workloads: dict[str, list[Shape]], filters: Filters, on_gpu: bool) -> list[Row]:
    """Lists the operators' rows that the filters ask for."""
    rows = []
    for name, suite in SUITES.items():
        if name not in (filters.suites or DEFAULT_SUITES):
            continue
        maths = filters.maths or (suite.gpu_maths if on_gpu else suite.cpu_maths)
        for shape, math in product(_shapes(name, workloads[suite.shapes], filters, on_gpu), maths):
            for layout, pass_ in product(
                _layouts(name, shape, math, filters, on_gpu), suite.passes
            ):
                rows.append(Row(name, shape.name, math, layout, pass_, shape))
    return [row for row in rows if filters.admit(row) and (on_gpu or row.math != "tf32")]
