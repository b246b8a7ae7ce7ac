"""Runs jobs in a child process, because a fault or a hang on a GPU ends all use of it there."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from naiad.bench.results import one_line

T = TypeVar("T")


class JobFailed(Exception):
    """A job raised, died or ran out of time."""


def _gpu_is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():
            # Random, because a capture that failed leaves the generator unusable.
            torch.rand(1, device="cuda").item()
    except RuntimeError:
        return False
    return True


def _serve(connection: Connection, parent_end: Connection) -> None:
    parent_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        try:
            job, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((job(*arguments), None, True))
        except Exception as error:
            connection.send((None, one_line(error), _gpu_is_usable()))


class Worker:
    """A forked child, replaced when it is lost. The parent must never start CUDA itself."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, job: Callable[..., T], *arguments: Any) -> T:
        """Returns `job(*arguments)`, or raises `JobFailed`."""
        if self._child is None:
            ours, theirs = multiprocessing.Pipe()
            started = multiprocessing.get_context("fork").Process(
                target=_serve, args=(theirs, ours)
            )
            started.start()
            theirs.close()
            self._child = (started, ours)
        process, connection = self._child
        try:
            connection.send((job, arguments))
            if not connection.poll(self._timeout_s):
                self.close()
                raise JobFailed(f"no result after {self._timeout_s:g} s")
            value, failure, usable = connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise JobFailed(f"the process died with status {process.exitcode}") from None
        if not usable:
            self.close()
        if failure is not None:
            raise JobFailed(failure)
        return value

    def close(self) -> None:
        """Ends the child."""
        if self._child is not None:
            process, connection = self._child
            self._child = None
            process.kill()
            process.join()
            connection.close()
