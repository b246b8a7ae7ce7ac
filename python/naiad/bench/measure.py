"""Measures one row of an operator: its error, then its time beside the peers'."""

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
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
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def session(device: torch.device, conv_tf32: bool, matmul_tf32: bool) -> Iterator[None]:
    """Sets the process up for one row. A GPU gets a stream on which graphs can be captured."""
    torch.manual_seed(0)
    if device.type == "cpu":
        yield
        return
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = conv_tf32, matmul_tf32
    torch.cuda.set_device(device)
    # Graphs' pools are not reused, and cannot be freed while another graph is being captured.
    torch.cuda.empty_cache()
    # A forced choice holds for one thread, so the backward pass must not move to another.
    with torch.cuda.stream(_stream(device)), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For references: PyTorch's own float64 convolution needs no search."""
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = True


def _tensors(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _reference(case: cases.Case, inputs: Sequence[Tensor]) -> list[Tensor]:
    plain = next(iter(case.peers.values()))
    with without_cudnn():
        return _tensors(plain(*(tensor.double() for tensor in inputs))())


def relative_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """The norm of the error over the norm of the reference, for the worst of the results."""
    errors = []
    for result, reference in zip(results, references, strict=True):
        if result.shape != reference.shape:
            raise ValueError(f"the result is {list(result.shape)}, not {list(reference.shape)}")
        errors.append((result - reference).norm() / reference.norm())
    return torch.stack(errors).max().item()


def peak_bytes(step: cases.Call, model: torch.nn.Module) -> int:
    """What a process that held only this model would need for a step on the GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    return torch.cuda.max_memory_allocated() - before + held


def rotation(read_bytes: int, written_bytes: int, cache_bytes: int) -> int:
    """How many more sets of inputs it takes to push the first out of the L2 cache."""
    # Every call writes the same memory, which displaces more each time only if it does not fit.
    displaced = read_bytes + (written_bytes if written_bytes > cache_bytes else 0)
    return min(math.ceil(2 * cache_bytes / displaced), _MAX_INPUT_SETS)


class _Bench:
    """One row's inputs and reference, which its contenders share."""

    def __init__(self, row: Row, device: torch.device) -> None:
        self.device = device
        self.case = cases.build(row, device)
        first = self.case.draw()
        self.reference = _reference(self.case, first)
        self.sets = [first]
        if device.type == "cuda":
            read = sum(tensor.nbytes for tensor in first)
            written = sum(tensor.numel() for tensor in self.reference) * first[0].itemsize
            others = rotation(read, written, torch.cuda.get_device_properties(device).L2_cache_size)
            self.sets += [self.case.draw() for _ in range(others)]

    def prepare(self, bind: cases.Binder, search: bool, candidate: int | None) -> _Trial:
        with choosing(search, candidate):
            trial = self._prepare(bind)
        if self.device.type == "cuda":
            return trial
        # With no graph to hold the choice of kernel, each sample must make it again.
        run = choosing(search, candidate)(trial.sample.run)
        return replace(trial, sample=timing.Sample(run, trial.sample.calls))

    def _prepare(self, bind: cases.Binder) -> _Trial:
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
        error = relative_error(results, self.reference)
        del results
        (estimate,) = timing.durations_us(calls[-1:], self.device)
        host = timing.host_us(calls[0], estimate) if self.device.type == "cuda" else None
        sample = timing.sample(calls, estimate, self.device)
        return _Trial(sample, calls, error, first_call_s, host)


def _compact(config: Any) -> str:
    return json.dumps(config, separators=(",", ":"))


def _row_session(row: Row, options: Options) -> AbstractContextManager[None]:
    tf32 = row.math == "tf32"
    return session(options.device, conv_tf32=tf32, matmul_tf32=tf32)


def compile_kernels(rows: Sequence[Row], options: Options) -> None:
    """Runs each kernel that measuring these rows will need, and times nothing."""
    for row in rows:
        with suppress(RuntimeError), _row_session(row, options):
            case = cases.build(row, options.device)
            with choosing(False, 0):
                call = case.naiad(*case.draw())
                call()
            count = len(control("last")["candidates"]) if options.tuned else 1
            for candidate in range(1, count):
                with suppress(RuntimeError), choosing(False, candidate):
                    call()


def measure(row: Row, options: Options) -> Result:
    """Raises if Naiad fails. A peer or a candidate that fails is left out, and says so."""
    with _row_session(row, options):
        return _measure(row, options)


def _times(samples: dict[str, timing.Sample], held: int, options: Options) -> dict[str, float]:
    if not held:
        return timing.interleaved_us(samples, options.seconds, options.device)
    from naiad.bench.holding import holding  # Triton comes only with a GPU's build of torch.

    for sample in samples.values():
        sample.run()  # A graph's first launch may wait for the device.
    with holding(held, patience_s=5 + 2 * options.seconds):
        return timing.interleaved_us(samples, options.seconds, options.device)


def _measure(row: Row, options: Options) -> Result:
    bench = _Bench(row, options.device)
    trials = {"naiad": bench.prepare(bench.case.naiad, options.tuned, None if options.tuned else 0)}
    last = control("last")

    def enter(name: str, bind: cases.Binder, candidate: int | None) -> None:
        try:
            trials[name] = bench.prepare(bind, candidate is None, candidate)
        except Exception as error:
            print(f"{row} {name} left out: {one_line(error)}", file=sys.stderr)

    for name, bind in bench.case.peers.items():
        if name in options.peers:
            enter(name, bind, None)
    # A training step runs several problems, each with its own candidates.
    single = row.suite != "gated_mlp"
    configs = last["candidates"] if options.candidates and single else []
    tuning_mattered = options.tuned and not (single and last["config"] == last["candidates"][0])
    forced = [f"candidate {index}" for index in range(max(len(configs), tuning_mattered))]
    for index, name in enumerate(forced):
        enter(name, bench.case.naiad, index)

    samples = {name: trial.sample for name, trial in trials.items()}
    times = _times(samples, row.held, options)

    result = Result.of(row, device_name(options.device), options.tuned)
    ours = trials["naiad"]
    result.naiad_us, result.error, result.naiad_host_us = times["naiad"], ours.error, ours.host_us
    if options.tuned:
        result.untuned_us = times.get("candidate 0" if tuning_mattered else "naiad")
    result.first_call_s, result.config = ours.first_call_s, _compact(last["config"])
    result.floor_us = row.h100_floor_us() if "H100" in result.device else None
    if peers := {name: times[name] for name in bench.case.peers if name in times}:
        best = trials[result.set_peers(peers)]
        result.peer_error, result.peer_host_us = best.error, best.host_us
        result.peer_first_call_s = best.first_call_s
    if configs:
        result.candidates = _compact(
            [
                {"config": config, "us": round(times[name], 2), "error": trials[name].error}
                for name, config in zip(forced, configs, strict=True)
                if name in times
            ]
        )
    # A gradient through an activation is allowed three times the error.
    tolerance = MATHS[row.math].tolerance * (1 if single else 3)
    errors = {name: trials[name].error for name in ("naiad", *forced) if name in trials}
    if wrong := [f"{name} {error:.1e}" for name, error in errors.items() if not error <= tolerance]:
        result.failure = f"error above {tolerance:.0e}: {', '.join(wrong)}"
    return result
