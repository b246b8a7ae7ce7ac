"""A row's figures, and the CSV file that holds them."""

import csv
import dataclasses
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import torch

from naiad._text import read_text
from naiad.bench.rows import Row

_VERSION = "1"
# Where a comma is the decimal mark, spreadsheets separate cells in another way.
_DELIMITERS = ",;\t"
# A spreadsheet would run such a cell as a formula, unless it gains an apostrophe.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def one_line(error: BaseException) -> str:
    """The start of an error's message, for a table."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


@dataclass
class Result:
    """One line of the CSV. A figure that was not measured is `None`."""

    suite: str
    name: str
    math: str
    layout: str
    pass_: str
    tuning: str
    floor_us: float | None = None
    naiad_us: float | None = None
    untuned_us: float | None = None
    best_peer_us: float | None = None
    speedup: float | None = None
    peers: str = ""
    error: float | None = None
    peer_error: float | None = None
    naiad_host_us: float | None = None
    peer_host_us: float | None = None
    first_call_s: float | None = None
    peer_first_call_s: float | None = None
    memory_ratio: float | None = None
    failure: str = ""
    device: str = ""
    torch: str = str(torch.__version__)
    config: str = ""
    candidates: str = ""
    version: str = _VERSION

    @classmethod
    def of(cls, row: Row, device: str, tuned: bool, failure: str = "") -> "Result":
        """A result with no figures yet."""
        tuning = "tuned" if tuned else "untuned"
        return cls(
            row.suite,
            row.name,
            row.math,
            row.layout,
            row.shown_pass,
            tuning,
            failure=failure,
            device=device,
        )

    def set_peers(self, times: dict[str, float]) -> str:
        """Records the peers' times after Naiad's, and returns the fastest one's name."""
        assert self.naiad_us is not None
        best = min(times, key=times.__getitem__)
        self.peers = " ".join(f"{name}={time:.1f}" for name, time in times.items())
        self.best_peer_us, self.speedup = times[best], times[best] / self.naiad_us
        return best

    @property
    def row(self) -> Row:
        """The row that was measured, without its shape."""
        return Row(self.suite, self.name, self.math, self.layout, self.pass_)

    @property
    def best_peer(self) -> str:
        """The name of the peer that the speed-up is over."""
        times = re.findall(r"(\S+)=(\d+(?:\.\d+)?)", self.peers)
        return min(times, key=lambda peer: float(peer[1]))[0] if times else ""

    def summary(self) -> str:
        """The figures in brief, for the terminal."""
        parts = [
            template.format(value)
            for template, value in (
                ("{:7.1f}us", self.naiad_us),
                ("{}", self.best_peer or None),
                ("{:7.1f}", self.best_peer_us),
                ("{:5.2f}x", self.speedup),
                ("untuned {:.1f}", self.untuned_us),
                ("floor {:.1f}", self.floor_us),
                ("err {:.0e}", self.error),
                ("memory {:.3f}x", self.memory_ratio),
                ("first step {:.1f}s", self.first_call_s if self.suite == "models" else None),
                ("FAILED {}", self.failure or None),
            )
            if value is not None
        ]
        return " ".join(parts)


_FIELDS = {field.name.rstrip("_"): field for field in dataclasses.fields(Result)}
_HEADER = ",".join(_FIELDS) + "\n"


def prepare(path: Path) -> None:
    """Makes an empty table, or makes sure that the file at `path` is one that can be added to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = path.read_bytes() if path.exists() else b""
    results = read(path) if content else []
    if not content.startswith(_HEADER.encode()):  # It is new, or a spreadsheet has saved it.
        write(path, results)


def _cell(value: str | float | None) -> str | None:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return None if value is None else f"{value:.6g}"


def _lines(results: Iterable[Result]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, vars(r).values()) for r in results)
    return text.getvalue().encode()


def write(path: Path, results: Iterable[Result]) -> None:
    """Replaces a table, which stays whole if that fails."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(_HEADER.encode() + _lines(results))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append(path: Path, results: Iterable[Result]) -> None:
    """Adds to a table, whose last newline an editor may have dropped."""
    with path.open("a+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write((b"" if file.read() == b"\n" else b"\n") + _lines(results))


class _Reader:
    """Turns the lines of one file into results."""

    def __init__(self, delimiter: str) -> None:
        self._allows_commas = delimiter != ","
        self._decimal_marks: set[str] = set()

    def result(self, cells: list[str]) -> Result:
        if len(cells) != len(_FIELDS):
            raise ValueError(f"expected {len(_FIELDS)} columns, got {len(cells)}")
        if cells[-1].strip() != _VERSION:
            raise ValueError(f"expected version {_VERSION}, got {cells[-1]!r}")
        values: dict = {
            field.name: self._text(cell) if field.type is str else self._number(column, cell)
            for (column, field), cell in zip(_FIELDS.items(), cells, strict=True)
        }
        return Result(**values)

    def _text(self, cell: str) -> str:
        return cell.removeprefix("'") if _FORMULA.match(cell) else cell

    def _number(self, column: str, cell: str) -> float | None:
        if "e" not in cell.lower():  # Before an exponent, either mark is plainly the decimal one.
            self._decimal_marks |= {".", ","}.intersection(cell)
        if self._allows_commas and len(self._decimal_marks) > 1:
            raise ValueError(
                f"{column} is {cell!r}, and the file's numbers have both points and commas: "
                "save it with one decimal mark and no thousands separator"
            )
        try:
            number = cell.replace(",", ".") if self._allows_commas else cell
            return float(number) if cell.strip() else None
        except ValueError:
            raise ValueError(f"{column}: expected a number such as 12.5, got {cell!r}") from None


def _check_header(cells: list[str]) -> None:
    for number, (cell, column) in enumerate(zip_longest(cells, _FIELDS, fillvalue=""), 1):
        if cell.strip().lower() != column:
            expected = repr(column) if column else "nothing"
            raise ValueError(
                f"not the header of this benchmark's results: expected {expected} in column "
                f"{number}, got {cell[:40]!r}"
            )


def read(path: Path) -> list[Result]:
    """Reads a table. Raises `ValueError` with the place of a fault."""
    text = read_text(path).replace("\r\n", "\n")
    delimiter = max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    filled = (cells for cells in lines if "".join(cells).strip())
    try:
        _check_header(next(filled, []))
        return list(map(_Reader(delimiter).result, filled))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {max(lines.line_num, 1)}: {error}") from error


def latest(results: Iterable[Result]) -> list[Result]:
    """Keeps the last result of each row, in the place of its first."""
    by_row = {(r.device, r.tuning, r.suite, r.name, r.math, r.layout, r.pass_): r for r in results}
    return list(by_row.values())
