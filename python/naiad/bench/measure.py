"""Measures one row of an operator: its error, then its time beside the peers'."""

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from naiad import _timing as timing
from naiad._library import control
from naiad.bench import cases
from naiad.bench.results import Result, one_line
from naiad.bench.rows import MATHS, Row

# Bounds a graph's size. Only inputs of about a thousandth of L2 reach it.
_MAX_INPUT_SETS = 2048


@dataclass(frozen=True)
class Options:
    """How every row of a run is measured."""

    device: torch.device
    tuned: bool
    seconds: float
    peers: Sequence[str]
    candidates: bool


@dataclass(frozen=True)
class _Trial:
    sample: timing.Sample
    calls: list[cases.Call]
    """They own the tensors that the sample's graph reads."""
    error: float
    first_call_s: float
    host_us: float | None


def device_name(device: torch.device) -> str:
    """Names the hardware in a result."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


@contextmanager
def choosing(search: bool, candidate: int | None = None) -> Iterator[None]:
    """Sets how kernels are chosen. `search` makes cuDNN and Naiad alike time their candidates.

    PyTorch keeps the first cuDNN algorithm that it chose for a shape, timed or not, so a peer must
    never run without `search`. Forcing candidate 0 gives Naiad's heuristic whatever is stored.
    """
    torch.backends.cudnn.benchmark = search
    control("force", candidate=candidate)
    try:
        yield
    finally:
        control("force", candidate=None)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def _tensors(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _reference(case: cases.Case, inputs: Sequence[Tensor]) -> list[Tensor]:
    plain = next(iter(case.peers.values()))
    torch.backends.cudnn.enabled = False
    try:
        return _tensors(plain(*(tensor.double() for tensor in inputs))())
    finally:
        torch.backends.cudnn.enabled = True


def _error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    errors = []
    for result, reference in zip(results, references, strict=True):
        if result.shape != reference.shape:
            raise ValueError(f"the result is {list(result.shape)}, not {list(reference.shape)}")
        errors.append((result - reference).norm() / reference.norm())
    return torch.stack(errors).max().item()


def _input_sets(case: cases.Case, row: Row, device: torch.device) -> list[tuple[Tensor, ...]]:
    """Enough sets that twice the L2 cache is read between two uses of one."""
    first = case.draw()
    if device.type == "cpu":
        return [first]
    read = list(first)
    if row.suite == "linear_backward":
        del read[row.pass_ == "wgrad"]
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    others = math.ceil(2 * cache_bytes / sum(tensor.nbytes for tensor in read))
    return [first, *(case.draw() for _ in range(min(others, _MAX_INPUT_SETS)))]


class _Bench:
    """One row's inputs and reference, which its contenders share."""

    def __init__(self, row: Row, device: torch.device) -> None:
        self.device = device
        self.case = cases.build(row, device)
        self.sets = _input_sets(self.case, row, device)
        self.reference = _reference(self.case, self.sets[0])

    def prepare(self, bind: cases.Binder) -> _Trial:
        calls = [bind(*inputs) for inputs in self.sets]
        start = time.perf_counter()
        # The allocator hands the same memory to the next call, which must write all of it.
        for result in _tensors(calls[0]()):
            result.fill_(math.nan)
        del result
        first_call_s = time.perf_counter() - start
        results = _tensors(calls[0]())
        if bind is self.case.naiad:
            results = [self.case.to_torch_order(result) for result in results]
        error = _error(results, self.reference)
        del results
        (estimate,) = timing.durations_us(calls[-1:], self.device)
        host = timing.host_us(calls[0], estimate) if self.device.type == "cuda" else None
        sample = timing.sample(calls, estimate, self.device)
        return _Trial(sample, calls, error, first_call_s, host)


def _compact(config: Any) -> str:
    return json.dumps(config, separators=(",", ":"))


def measure(row: Row, options: Options) -> Result:
    """Raises if Naiad fails. A peer or a candidate that fails is left out, and says so."""
    torch.manual_seed(0)
    if options.device.type == "cpu":
        return _measure(row, options)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = row.math == "tf32"
    torch.cuda.set_device(options.device)
    # Graphs' pools are not reused, and cannot be freed while another graph is being captured.
    torch.cuda.empty_cache()
    with torch.cuda.stream(_stream(options.device)):
        return _measure(row, options)


def _measure(row: Row, options: Options) -> Result:
    bench = _Bench(row, options.device)
    with choosing(options.tuned, None if options.tuned else 0):
        trials = {"naiad": bench.prepare(bench.case.naiad)}
        last = control("last")

    def enter(name: str, bind: cases.Binder, candidate: int | None) -> None:
        try:
            with choosing(candidate is None, candidate):
                trials[name] = bench.prepare(bind)
        except Exception as error:
            print(f"{row} {name} left out: {one_line(error)}", file=sys.stderr)

    for name, bind in bench.case.peers.items():
        if name in options.peers:
            enter(name, bind, None)
    listed = options.candidates and row.suite != "gated_mlp"
    configs = {f"candidate {i}": config for i, config in enumerate(last["candidates"]) if listed}
    for index, name in enumerate(configs):
        enter(name, bench.case.naiad, index)

    samples = {name: trial.sample for name, trial in trials.items()}
    if options.device.type == "cpu":
        # With no graph to hold the choice of kernel, each sample must make it again.
        forced = {name: i for i, name in enumerate(configs)} | ({} if options.tuned else {"naiad": 0})
        for name in forced.keys() & samples.keys():
            run = choosing(False, forced[name])(samples[name].run)
            samples[name] = timing.Sample(run, samples[name].calls)
    times = timing.interleaved_us(samples, options.seconds, options.device)

    result = Result.of(row, device_name(options.device), options.tuned)
    ours = trials["naiad"]
    result.naiad_us, result.error, result.naiad_host_us = times["naiad"], ours.error, ours.host_us
    result.first_call_s, result.config = ours.first_call_s, _compact(last["config"])
    result.floor_us = row.h100_floor_us() if "H100" in result.device else None
    if peers := {name: times[name] for name in bench.case.peers if name in times}:
        best = trials[result.set_peers(peers)]
        result.peer_error, result.peer_host_us = best.error, best.host_us
    if configs:
        result.candidates = _compact(
            [
                {"config": config, "us": round(times[name], 2), "error": trials[name].error}
                for name, config in configs.items()
                if name in times
            ]
        )
    # A gradient through an activation is allowed three times the error.
    tolerance = MATHS[row.math].tolerance * (3 if row.suite == "gated_mlp" else 1)
    wrong = [name for name in ("naiad", *configs) if name in trials]
    if wrong := [name for name in wrong if not trials[name].error <= tolerance]:
        errors = ", ".join(f"{name} {trials[name].error:.1e}" for name in wrong)
        result.failure = f"error above {tolerance:.0e}: {errors}"
    return result
