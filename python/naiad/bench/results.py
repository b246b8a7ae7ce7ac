"""A row's figures, and the CSV file that holds them."""

import csv
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from naiad.bench.rows import Row

_VERSION = "1"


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
    def of(cls, row: Row, device: str, tuned: bool) -> "Result":
        """A result with no figures yet."""
        tuning = "tuned" if tuned else "untuned"
        return cls(row.suite, row.name, row.math, row.layout, row.pass_, tuning, device=device)

    def set_peers(self, times: dict[str, float]) -> str:
        """Records the peers' times after Naiad's, and returns the fastest one's name."""
        assert self.naiad_us is not None
        best = min(times, key=times.__getitem__)
        self.peers = " ".join(f"{name}={time:.1f}" for name, time in times.items())
        self.best_peer_us, self.speedup = times[best], times[best] / self.naiad_us
        return best

    def summary(self) -> str:
        """The figures in brief, for the terminal."""
        parts = [
            template.format(value)
            for template, value in (
                ("{:7.1f}us", self.naiad_us),
                ("peer {:7.1f}", self.best_peer_us),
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


def prepare(path: Path) -> None:
    """Makes an empty table, or checks that the file at `path` is one that can be added to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size:
        read(path)
    else:
        write(path, [])


def write(path: Path, results: Iterable[Result]) -> None:
    """Replaces a table."""
    path.write_text(",".join(_FIELDS) + "\n", encoding="utf-8")
    append(path, results)


def append(path: Path, results: Iterable[Result]) -> None:
    """Adds to a table."""
    with path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [f"{value:.6g}" if isinstance(value, float) else value for value in vars(r).values()]
            for r in results
        )


def _parse(cells: list[str]) -> Result:
    if len(cells) != len(_FIELDS) or cells[-1] != _VERSION:
        raise ValueError(f"expected {len(_FIELDS)} columns of version {_VERSION}")
    values: dict = {
        field.name: cell if field.type is str else float(cell) if cell else None
        for field, cell in zip(_FIELDS.values(), cells, strict=True)
    }
    return Result(**values)


def read(path: Path) -> list[Result]:
    """Reads a table. Raises `ValueError` with the place of a fault."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = csv.reader(file)
        try:
            if next(lines, None) != list(_FIELDS):
                raise ValueError("not a table of this benchmark's results")
            return [_parse(cells) for cells in lines if cells]
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {lines.line_num}: {error}") from error


def latest(results: Iterable[Result]) -> list[Result]:
    """Keeps the last result of each row, in the place of its first."""
    by_row = {(r.device, r.tuning, r.suite, r.name, r.math, r.layout, r.pass_): r for r in results}
    return list(by_row.values())
