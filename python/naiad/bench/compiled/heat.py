"""One model run in every way, in a process of its own. `schedule` says when each stage may run."""

import copy
import importlib
import json
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from naiad import _timing as timing
from naiad.bench.compiled import catalog
from naiad.bench.compiled.catalog import Way
from naiad.bench.measure import Options, choosing, device_name, peak_bytes, session
from naiad.bench.results import Result, one_line
from naiad.bench.rows import MATHS, Row

# A loop starts on an idle GPU, and must be long beside the wait for its first kernel.
_LOOP_US = 20_000
_LOOP_STEPS = 3
_LEAST_LIMIT = 1e-5

_Outcome = dict[str, list[Tensor]]
"""A step's `output`, and in training its `gradients`."""


@dataclass
class _Contender:
    step: Callable[[], _Outcome]
    first_step_s: float
    errors: dict[str, float]
    """Against eager PyTorch, for each part of the outcome."""
    peak_bytes: int | None = None
    notes: dict[str, float] = field(default_factory=dict)


def _step(run: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor, narrow: bool) -> _Outcome:
    if not model.training:
        with torch.no_grad():
            return {"output": [run(x)]}
    # A graph's replay would go on reading the casts that autocast had cached.
    with torch.autocast(x.device.type, torch.bfloat16, enabled=narrow, cache_enabled=False):
        y = run(x)
    y.backward(y.detach())
    gradients = []
    for parameter in model.parameters():
        gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        parameter.grad = None
    return {"output": [y.detach()], "gradients": gradients}


def errors_of(outcome: _Outcome, reference: _Outcome) -> dict[str, float]:
    """The norm of the error over the norm of the reference, with each part as one vector."""

    def flat(tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in tensors]).float()

    errors = {}
    for part, tensors in reference.items():
        if [t.shape for t in outcome[part]] != [t.shape for t in tensors]:
            raise ValueError(f"the {part} differ in shape from eager PyTorch's")
        expected = flat(tensors)
        errors[part] = ((flat(outcome[part]) - expected).norm() / expected.norm()).item()
    return errors


class Heat:
    """Measures the rows of one model."""

    _RUNNER = "naiad"

    def __init__(self, rows: Sequence[Row], options: Options) -> None:
        self._rows, self._options, self._device = rows, options, options.device
        self._name, self._on_gpu = rows[0].name, options.device.type == "cuda"
        self._entry = catalog.find(self._name)
        self._ours = list(dict.fromkeys(Way(self._RUNNER, row.layout) for row in rows))
        self._peers = self._choose_peers()
        self._contenders: dict[Way, _Contender] = {}
        self._reference: _Outcome = {}
        self._limits: dict[str, float] = {}

        dtype = MATHS[rows[0].math].dtype
        self._narrow = dtype != torch.float32
        stored = torch.float32 if self._entry.training else dtype
        shape = self._entry.input_shape if self._on_gpu else self._entry.cpu_input_shape()
        with self._session(), self._device:
            model = self._entry.build().train(self._entry.training).to(stored)
            x = torch.randn(shape, dtype=stored)
        self._copies = {torch.contiguous_format: (model, x)}
        with self._session():
            self._warm_up()

    def _choose_peers(self) -> list[Way]:
        return catalog.peers(self._entry, self._options.peers)

    def _rivals(self, way: Way) -> list[Way]:
        """The peers that its speed-up is over."""
        return self._peers

    def _warm_up(self) -> None:
        """Starts Inductor and its workers, which the first contender would otherwise pay for."""
        run = torch.compile(lambda x: F.silu(F.conv2d(x, x)), backend=catalog.BACKENDS["compiled"])
        run(torch.ones(8, 8, 3, 3, device=self._device, requires_grad=True)).sum().backward()

    def _runner(self, way: Way, model: nn.Module) -> tuple[Callable[[Tensor], Tensor], nn.Module]:
        """What to call, and the model whose parameters that reads."""
        backend = catalog.BACKENDS.get(way.runner)
        if backend == "naiad":  # A checkout that is only on the path has no entry point.
            importlib.import_module("naiad.compiler")
        return torch.compile(model, backend=backend, dynamic=False) if backend else model, model

    @contextmanager
    def _session(self) -> Iterator[None]:
        try:
            with session(self._device, conv_tf32=True, matmul_tf32=False):
                yield
        finally:
            torch.cuda.empty_cache()  # The other models need the memory.

    def _choosing(self, way: Way, alone: bool) -> AbstractContextManager[None]:
        """Kernels are only ever searched for on an idle device."""
        untuned = way.runner == "naiad" and not (alone and self._options.tuned)
        return choosing(False, 0) if untuned else choosing(alone)

    @contextmanager
    def _leaving_out(self, way: Way) -> Iterator[None]:
        """A peer that fails is left out, and says so. If Naiad fails, so does the stage."""
        try:
            yield
        except Exception as error:
            if way in self._ours:
                traceback.print_exc()  # A compiler's error does not fit the table's one line.
                raise
            print(f"{self._name} {way} left out: {one_line(error)}", file=sys.stderr)

    def _model_and_input(self, layout: str) -> tuple[nn.Module, Tensor]:
        form = self._entry.memory_format(layout)
        if form not in self._copies:
            model, x = self._copies[torch.contiguous_format]
            model = copy.deepcopy(model).to(memory_format=form)  # type: ignore[call-overload]
            self._copies[form] = (model, x.contiguous(memory_format=form))
        return self._copies[form]

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _enter(self, way: Way, alone: bool) -> None:
        model, x = self._model_and_input(way.layout)
        run, model = self._runner(way, model)
        step = partial(_step, run, model, x, self._narrow)
        with self._choosing(way, alone):
            self._synchronize()
            start = time.perf_counter()
            outcome = step()
            self._synchronize()
        first_step_s = time.perf_counter() - start
        self._reference = self._reference or outcome
        self._contenders[way] = _Contender(step, first_step_s, errors_of(outcome, self._reference))

    def search(self) -> None:
        """Runs eager PyTorch, for the reference and for cuDNN to choose its kernels. Runs alone."""
        layouts = {peer.layout for peer in self._peers}
        if any(peer.runner == "compiled" for peer in self._peers):
            layouts.add("nhwc")  # Inductor may move to it, whatever it is given.
        with self._session():
            for layout in sorted(layouts) or [self._ours[0].layout]:
                self._enter(Way("eager", layout), alone=bool(self._peers))
            # A model amplifies rounding by its own factor, so the limits come from eager's error.
            wide = torch.float32 if self._narrow else torch.float64
            model, x = self._model_and_input("nchw")
            model = copy.deepcopy(model).to(wide)
            with choosing(False):
                errors = errors_of(self._reference, _step(model, model, x.to(wide), narrow=False))
            self._limits = {part: max(3 * error, _LEAST_LIMIT) for part, error in errors.items()}
            del model

    def compile(self) -> None:
        """Takes the first step in each compiled way. Runs beside the other models."""
        # Naiad goes first, so that it gains nothing from the kernels that a peer has compiled.
        for way in (*self._ours, *self._peers):
            if way not in self._contenders:
                with self._leaving_out(way), self._session():
                    self._enter(way, alone=False)

    def _loop(self, step: Callable[[], object], estimate_us: float) -> timing.Sample:
        """Timed on the host and to the end, or one contender's queue would hide another's delay."""
        steps = max(math.ceil(_LOOP_US / estimate_us), _LOOP_STEPS)

        def run() -> None:
            for _ in range(steps):
                step()
            self._synchronize()

        return timing.Sample(run, steps)

    def _sample(self, way: Way, pass_: str, pool: timing.Pool) -> timing.Sample:
        contender = self._contenders[way]
        with self._choosing(way, alone=True):
            contender.step()  # Tunes.
            if self._on_gpu:
                contender.peak_bytes = peak_bytes(
                    contender.step, self._model_and_input(way.layout)[0]
                )
            (estimate,) = timing.durations_us([contender.step], self._device)
            if pass_ == catalog.GRAPH:
                torch.cuda.empty_cache()
                return timing.sample([contender.step], estimate / 10, self._device, pool)
        loop = self._loop(contender.step, estimate)

        def run() -> None:
            with self._choosing(way, alone=True):
                loop.run()

        return timing.Sample(run, loop.calls)

    def time(self, pass_: str) -> list[Result]:
        """Returns the results of the rows of one pass. Runs alone."""
        with self._session():
            times = self._times(pass_)
        return [self._result(row, times) for row in self._rows if row.pass_ == pass_]

    def _times(self, pass_: str) -> dict[Way, float]:
        # No replay's results are read, so the graphs can share their memory.
        pool = torch.cuda.graph_pool_handle() if self._on_gpu else None
        samples = {}
        ways = [way for way in (*self._ours, *self._peers) if way in self._contenders]
        for way in ways:
            with self._leaving_out(way):
                samples[str(way)] = self._sample(way, pass_, pool)
        self._synchronize()
        clock = self._device if pass_ == catalog.GRAPH else torch.device("cpu")
        times = timing.interleaved_us(samples, 10 * self._options.seconds, clock)
        return {way: times[str(way)] for way in ways if str(way) in times}

    def _figures(self, way: Way, time_us: float) -> dict[str, float]:
        contender = self._contenders[way]
        figures = {"us": time_us, "first_step_s": contender.first_step_s, **contender.notes}
        figures |= {f"{part}_error": error for part, error in contender.errors.items()}
        if contender.peak_bytes is not None:
            figures["peak_mib"] = contender.peak_bytes / 2**20
        return {name: float(f"{value:.5g}") for name, value in figures.items()}

    def _result(self, row: Row, times: dict[Way, float]) -> Result:
        way = Way(self._RUNNER, row.layout)
        peers = [peer for peer in self._rivals(way) if peer in times]
        ours = self._contenders[way]
        result = Result.of(row, device_name(self._device), self._options.tuned)
        result.naiad_us, result.first_call_s = times[way], ours.first_step_s
        result.error = ours.errors["output"]
        shown = [way, *(peer for peer in self._peers if peer in times)]
        figures = {str(each): self._figures(each, times[each]) for each in shown}
        result.config = json.dumps(figures, separators=(",", ":"))
        if peers:
            result.set_peers({str(peer): times[peer] for peer in peers})
            best = self._contenders[min(peers, key=times.__getitem__)]
            result.peer_error, result.peer_first_call_s = best.errors["output"], best.first_step_s
            if ours.peak_bytes and best.peak_bytes:
                result.memory_ratio = ours.peak_bytes / best.peak_bytes
        result.failure = ", ".join(
            f"{part}: error {error:.1e} is above {self._limits[part]:.1e}"
            for part, error in ours.errors.items()
            if not error <= self._limits[part]
        )
        return result
