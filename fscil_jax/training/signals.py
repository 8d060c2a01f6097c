"""Stopping on SIGTERM or Ctrl-C, at a moment when the work can be saved."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


class Stopped(KeyboardInterrupt):
    """A signal ended the run, which can be resumed."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number = number


@dataclass
class Request:
    made: bool = False
    signal: int = signal.SIGTERM


@contextmanager
def immediate() -> Iterator[None]:
    """Raise `Stopped` as soon as a signal arrives."""

    def stop(number: int) -> None:
        raise Stopped(number)

    def send_again(lost: Any) -> None:
        """Python drops what is raised in a finaliser, or in a callback of the garbage collector."""
        if isinstance(lost.exc_value, Stopped):
            threading.Timer(0.05, os.kill, (os.getpid(), lost.exc_value.number)).start()
        else:
            report(lost)

    report, sys.unraisablehook = sys.unraisablehook, send_again
    try:
        with _handling(stop):
            yield
    finally:
        sys.unraisablehook = report


@contextmanager
def deferred() -> Iterator[Request]:
    """Only note a signal, for the caller to act on. A second Ctrl-C does not wait."""
    request = Request()

    def note(number: int) -> None:
        if request.made and number == signal.SIGINT:
            raise Stopped(number)
        request.made, request.signal = True, number

    with _handling(note):
        try:
            yield request
        except RuntimeError:
            if request.made:  # The signal also reached a data worker that was still starting.
                raise Stopped(request.signal) from None
            raise


@contextmanager
def _handling(handler: Callable[[int], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
    previous = [signal.signal(number, lambda n, _: handler(n)) for number in numbers]
    try:
        yield
    finally:
        for number, old in zip(numbers, previous, strict=True):
            signal.signal(number, signal.SIG_DFL if old is None else old)
