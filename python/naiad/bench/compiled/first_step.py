"""One contender's first step, in a process and with caches that no other has warmed."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from naiad.bench.compiled.catalog import Way
from naiad.bench.compiled.heat import Heat
from naiad.bench.measure import Options
from naiad.bench.rows import Row

_CACHES = ("NAIAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class FirstStepHeat(Heat):
    """Starts with a step of eager PyTorch, which loads its libraries and gives the reference."""

    def __init__(self, rows: Sequence[Row], options: Options, way: Way, caches: Path) -> None:
        os.environ.update({name: str(caches / name) for name in _CACHES})
        super().__init__(rows, options)
        self._way = way
        with self._session():
            self._enter(replace(way, runner="eager"), alone=False)

    def first_step(self) -> tuple[float, float]:
        """Its seconds, and its output's error."""
        with self._session():
            self._enter(self._way, alone=False)
        contender = self._contenders[self._way]
        return contender.first_step_s, contender.errors["output"]
