"""The shapes to measure, and the least work that each takes."""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from naiad._text import read_text

DEFAULT_FILE = Path(__file__).with_name("workloads.json")

_CPU_OPERATIONS = 4e9
_CPU_ACTIVATIONS = 2**22
_CPU_ROWS = 256


def _require_sizes(least: int, **values: object) -> None:
    for name, value in values.items():
        sizes = value if isinstance(value, list) else [value]
        if not all(type(size) is int and size >= least for size in sizes):
            raise ValueError(f"{name} is {value!r}, expected whole numbers from {least}")


@dataclass(frozen=True)
class Conv:
    """A convolution in one to three dimensions."""

    name: str
    batch: int
    in_channels: int
    size: list[int]
    out_channels: int
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def __post_init__(self) -> None:
        sizes = {key: value for key, value in vars(self).items() if key not in ("name", "padding")}
        _require_sizes(1, **sizes)
        _require_sizes(0, padding=self.padding)
        axes = (self.size, self.kernel, self.stride, self.padding, self.dilation)
        if {len(values) for values in axes} not in ({1}, {2}, {3}):
            raise ValueError("size, kernel, stride, padding and dilation need one length, 1 to 3")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"{self.groups} groups do not divide the channels")
        if min(self.output_shape) < 1:
            raise ValueError("the filter is larger than the padded input")

    @property
    def input_shape(self) -> list[int]:
        return [self.batch, self.in_channels, *self.size]

    @property
    def weight_shape(self) -> list[int]:
        return [self.out_channels, self.in_channels // self.groups, *self.kernel]

    @property
    def output_shape(self) -> list[int]:
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        return [self.batch, self.out_channels, *size]

    @property
    def activations(self) -> int:
        return math.prod(self.input_shape) + math.prod(self.output_shape)

    @property
    def elements(self) -> int:
        return self.activations + math.prod(self.weight_shape)

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.output_shape) * math.prod(self.weight_shape[1:])

    def cut_for_cpu(self) -> "Conv":
        """Halves the batch until one call takes a fraction of a second."""
        small = self.operations <= _CPU_OPERATIONS and self.activations <= _CPU_ACTIVATIONS
        if small or self.batch == 1:
            return self
        return dataclasses.replace(self, batch=self.batch // 2).cut_for_cpu()


@dataclass(frozen=True)
class Product:
    """A linear layer, or with two weights a gated projection."""

    name: str
    rows: int
    in_features: int
    out_features: int
    weights: int

    def __post_init__(self) -> None:
        _require_sizes(
            1, rows=self.rows, in_features=self.in_features, out_features=self.out_features
        )

    @property
    def elements(self) -> int:
        activations = self.rows * (self.in_features + self.out_features)
        return activations + self.weights * self.in_features * self.out_features

    @property
    def operations(self) -> int:
        return 2 * self.weights * self.rows * self.in_features * self.out_features

    def cut_for_cpu(self) -> "Product":
        """Drops rows until one call takes a fraction of a second."""
        return dataclasses.replace(self, rows=min(self.rows, _CPU_ROWS))


Shape = Conv | Product

_READERS: dict[str, Callable[[dict], Shape]] = {
    "conv": lambda entry: Conv(**entry),
    "conv_general": lambda entry: Conv(**entry),
    "linear": lambda entry: Product(**entry, weights=1),
    "gated_proj": lambda entry: Product(**entry, weights=2),
}


def load(path: Path) -> dict[str, list[Shape]]:
    """Reads lists of shapes by suite. Raises `ValueError` with the place of a fault."""
    try:
        return parse(read_text(path), path)
    except OSError as error:
        raise ValueError(f"{path}: {error}") from error


def parse(text: str, path: Path) -> dict[str, list[Shape]]:
    """As `load`, for the text of the file at `path`."""
    try:
        lists = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if not isinstance(lists, dict) or lists.pop("version", 1) != 1:
        raise ValueError(f"{path}: expected version 1, an object of lists of shapes")
    shapes: dict[str, list[Shape]] = {suite: [] for suite in _READERS}
    for suite, entries in lists.items():
        if suite not in _READERS or not isinstance(entries, list):
            raise ValueError(f"{path}: {suite!r} is not one of the lists {', '.join(_READERS)}")
        for number, entry in enumerate(entries, 1):
            try:
                shapes[suite].append(_READERS[suite](entry))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path}: entry {number} of {suite}: {error}") from error
    return shapes
