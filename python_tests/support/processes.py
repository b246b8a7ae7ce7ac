"""Runs a test's function in a process of its own, with a cache of its own."""

import inspect
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_TESTS = Path(__file__).resolve().parent.parent
_TIMEOUT_S = 300
_PROGRAM = """
import json, runpy, sys, torch
tests, file, name, arguments = json.loads(sys.argv[1])
sys.path.insert(0, tests)
torch.set_num_threads(1)
print(json.dumps(runpy.run_path(file)[name](*arguments)))
"""


@dataclass(frozen=True)
class Outcome:
    value: Any
    stderr: str

    def lines(self, prefix: str) -> list[str]:
        return [line for line in self.stderr.splitlines() if line.startswith(f"naiad: {prefix}")]


def in_new_process(
    cache: Path | str, function: Callable[..., Any], *arguments: Any, **environment: str
) -> Outcome:
    """The function must be at the top of its file. Its arguments and result pass as JSON."""
    unset = ("NAIAD_AUTOTUNE", "NAIAD_LOG", "NAIAD_RECORD", "NAIAD_CACHE_MAX_MB")
    inherited = {name: value for name, value in os.environ.items() if name not in unset}
    call = json.dumps([str(_TESTS), inspect.getfile(function), function.__name__, arguments])
    child = subprocess.run(
        [sys.executable, "-c", _PROGRAM, call],
        env={**inherited, "NAIAD_CACHE_DIR": str(cache), **environment},
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_S,
    )
    assert child.returncode == 0, child.stderr
    return Outcome(json.loads(child.stdout.splitlines()[-1]), child.stderr)


class Fork:
    """A function that runs in a copy of this process, which is much quicker than a new one.

    Naiad reads its environment on first use, so copies made before that can each have their own.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any, **environment: str) -> None:
        self._answer, writing = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.environ.update(environment)
                os.write(writing, json.dumps(function(*arguments)).encode())
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(writing)

    def status(self) -> int:
        """Waits. A signal's number comes back negative."""
        with open(self._answer) as answer:
            self._text = answer.read()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def result(self) -> Any:
        assert self.status() == 0
        return json.loads(self._text)
