"""One model under `naiad.enable()`, beside eager PyTorch and `patch` in the same layout."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor, nn

import naiad
from naiad.bench.compiled.catalog import Way
from naiad.bench.compiled.heat import Heat, errors_of
from naiad.bench.measure import choosing


class EnabledHeat(Heat):
    """Verdicts are timings, so all of it runs alone."""

    _RUNNER = "enabled"

    def _choose_peers(self) -> list[Way]:
        return [replace(way, runner=name) for way in self._ours for name in ("eager", "patched")]

    def _rivals(self, way: Way) -> list[Way]:
        return [replace(way, runner="eager")]

    def _warm_up(self) -> None:
        """Nothing here uses Inductor."""

    @contextmanager
    def _choosing(self, way: Way, alone: bool) -> Iterator[None]:
        # `enable` never tunes, so neither may the peer that runs the same kernels.
        with (
            choosing(False, 0) if way.runner == "patched" else choosing(True),
            naiad.enabled() if way.runner == "enabled" else nullcontext(),
        ):
            yield

    def _runner(self, way: Way, model: nn.Module) -> tuple[Callable[[Tensor], Tensor], nn.Module]:
        if way.runner == "patched":
            model = naiad.patch(copy.deepcopy(model))
        return model, model

    def search(self) -> None:
        """Also steps until every shape has its verdict."""
        super().search()
        with self._session():
            for way in self._ours:
                self._settle(way)

    def _settle(self, way: Way) -> None:
        start, steps = time.perf_counter(), 1
        naiad.report(reset=True)
        self._enter(way, alone=True)
        contender = self._contenders[way]
        with self._choosing(way, alone=True):
            while not naiad.report(reset=True).is_settled:
                contender.step()
                self._synchronize()
                steps += 1
            seconds = time.perf_counter() - start
            contender.errors = errors_of(contender.step(), self._reference)
        share = naiad.report(reset=True).share
        contender.notes = {"settled_s": seconds, "settled_steps": steps, "share": share}
