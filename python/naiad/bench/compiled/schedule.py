"""Shares one device among models: they compile side by side, and each is timed alone."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from naiad.bench.compiled.catalog import BACKENDS, ENABLED, FIRST_STEP, PASSES, Way
from naiad.bench.compiled.enabled import EnabledHeat
from naiad.bench.compiled.first_step import FirstStepHeat
from naiad.bench.compiled.heat import Heat
from naiad.bench.measure import Options
from naiad.bench.results import Result
from naiad.bench.rows import Row
from naiad.bench.worker import JobFailed, JobLate, Worker

_heat: Heat
"""In a worker, its model."""


def _load(kind: Callable[..., Heat], *arguments: Any) -> None:
    global _heat
    _heat = kind(*arguments)


def _advance(stage: Callable[..., Any], *arguments: Any) -> Any:
    return getattr(_heat, stage.__name__)(*arguments)


class _Lane:
    """A model's process. After a failure it runs nothing more, and the rows that are left fail."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.failure = rows, ""
        self._worker = Worker()

    def start(self, job: Callable[..., object], *arguments: Any) -> None:
        if not self.failure:
            self._worker.start(job, *arguments)

    def wait(self, deadline: float) -> Any:
        if self.failure:
            return None
        try:
            return self._worker.wait(max(deadline - time.monotonic(), 0))
        except JobFailed as failure:
            late = isinstance(failure, JobLate)
            self.failure = "no result within --timeout" if late else str(failure)
            self.close()
            return None

    def run(self, timeout_s: float, stage: Callable[..., Any], *arguments: Any) -> Any:
        self.start(_advance, stage, *arguments)
        return self.wait(time.monotonic() + timeout_s)

    def close(self) -> None:
        self._worker.close()


def _wait_for(lanes: Iterable[_Lane], timeout_s: float) -> list[Any]:
    deadline = time.monotonic() + timeout_s
    return [lane.wait(deadline) for lane in lanes]


def _measure_together(
    lanes: list[_Lane], options: Options, timeout_s: float, device_name: str
) -> Iterator[Result]:
    start = time.monotonic()

    def announce(stage: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s: {stage}", flush=True)

    announce(f"building {', '.join(lane.rows[0].name for lane in lanes)}")
    for lane in lanes:
        lane.start(
            _load, EnabledHeat if lane.rows[0].pass_ == ENABLED else Heat, lane.rows, options
        )
    _wait_for(lanes, timeout_s)
    announce("running eager PyTorch, one model at a time")
    for lane in lanes:
        lane.run(timeout_s, Heat.search)
    announce("compiling side by side")
    for lane in lanes:
        lane.start(_advance, Heat.compile)
    _wait_for(lanes, timeout_s)
    announce("timing, one model at a time")
    for lane in lanes:
        for pass_ in PASSES:  # The loop goes first, as a failed capture can spoil the process.
            if rows := [row for row in lane.rows if row.pass_ == pass_]:
                yield from lane.run(timeout_s, Heat.time, pass_) or [
                    Result.of(row, device_name, options.tuned, lane.failure) for row in rows
                ]
        lane.close()


def _measure_first_steps(
    rows: Sequence[Row], options: Options, timeout_s: float, device_name: str
) -> Iterator[Result]:
    """All load together. Then the two back ends take each row's first step side by side."""
    with ExitStack() as stack:
        pairs: list[list[_Lane]] = [[] for _ in rows]
        for (row, pair), runner in product(zip(rows, pairs, strict=True), BACKENDS):
            caches = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
            pair.append(stack.enter_context(closing(_Lane([row]))))
            pair[-1].start(_load, FirstStepHeat, [row], options, Way(runner, row.layout), caches)
        _wait_for(chain(*pairs), timeout_s)
        for row, pair in zip(rows, pairs, strict=True):
            for lane in pair:
                lane.start(_advance, FirstStepHeat.first_step)
            ours, peers = _wait_for(pair, timeout_s)
            result = Result.of(row, device_name, False, pair[0].failure or pair[1].failure)
            if not result.failure:
                result.first_call_s, result.error = ours
                result.peer_first_call_s, result.peer_error = peers
                result.naiad_us = 1e6 * ours[0]
                result.set_peers({str(Way("compiled", row.layout)): 1e6 * peers[0]})
            yield result


def measure(
    rows: Sequence[Row], options: Options, jobs: int, timeout_s: float, device_name: str
) -> Iterator[Result]:
    """Yields each row's result, with up to `jobs` models loaded at once."""
    heats: dict[tuple[str, bool], list[Row]] = {}
    first_steps = [row for row in rows if row.pass_ == FIRST_STEP]
    for row in rows:
        if row.pass_ != FIRST_STEP:
            heats.setdefault((row.name, row.pass_ == ENABLED), []).append(row)
    groups, jobs = list(heats.values()), max(jobs, 1)
    for first in range(0, len(groups), jobs):
        with ExitStack() as stack:
            lanes = [stack.enter_context(closing(_Lane(it))) for it in groups[first : first + jobs]]
            yield from _measure_together(lanes, options, timeout_s, device_name)
    for first in range(0, len(first_steps), jobs):
        batch = first_steps[first : first + jobs]
        yield from _measure_first_steps(batch, options, timeout_s, device_name)
