"""Calls in a process of their own, whose crash, noise and GPU memory end with it."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from quantdock.errors import QuantdockError, first_line


class Isolated:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_answer, args=(theirs,))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Isolated:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def begin(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._pipe.send((function, arguments))

    def result(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise QuantdockError(f"no answer in {seconds:.0f} seconds")
        try:
            failure, value = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise QuantdockError(f"its process ended with {self._process.exitcode}") from None
        if failure:
            raise QuantdockError(failure)
        return value


def _answer(pipe: Connection) -> None:
    nothing = os.open(os.devnull, os.O_WRONLY)
    for descriptor in 1, 2:
        os.dup2(nothing, descriptor)
    while True:
        try:
            function, arguments = pipe.recv()
            pipe.send((None, function(*arguments)))
        except EOFError:
            return
        except (Exception, SystemExit) as error:
            pipe.send((f"{type(error).__name__}: {first_line(error)}", None))
