"""Processes that each have a GPU or a share of the cores.

Nothing here imports NumPy or JAX, since a worker must take its share before they count devices.
"""

import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from fscil_jax.core import console, machine
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError

Task = Callable[[LastUsed], Any]

_LIST_DEVICES = "import jax; print(jax.default_backend(), jax.local_device_count())"


@dataclass(frozen=True)
class Failure:
    reason: str


def attempt(task: Task, reused: LastUsed) -> Any:
    """What the task returns, or else its `Failure`."""
    try:
        return task(reused)
    except (UserError, OSError) as error:
        return Failure(str(error))
    except Exception as error:
        console.say(traceback.format_exc())
        return Failure(f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class Inheritance:
    """What another process needs in order to run cells as this one would.

    Attributes:
        setup: the pickled function that it calls first. Unpickling that imports JAX.
    """

    path: list[str]
    setup: bytes

    def take(self) -> None:
        sys.path[:] = self.path
        pickle.loads(self.setup)()


@dataclass(frozen=True)
class Share:
    cores: list[int]
    gpu: str | None


def shares(jobs: int) -> list[Share]:
    """At most so many. They are equal, so that no result depends on which worker made it."""
    platform, count = _devices()
    if platform not in ("cpu", "gpu"):
        raise UserError(f"--jobs divides GPUs or cores, and this machine has a {platform.upper()}.")
    pinned = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if pinned else list(range(machine.cores()))
    gpus: list[Any] = [None] * len(cores)
    if platform == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        gpus = [name.strip() for name in visible.split(",")[:count]]
    each = len(cores) // len(gpus := gpus[:jobs])
    return [Share(cores[i * each : (i + 1) * each] or cores, gpu) for i, gpu in enumerate(gpus)]


def _devices() -> tuple[str, int]:
    """JAX is asked in another process, so that this one takes no GPU's memory."""
    asked = subprocess.run(
        [sys.executable, "-P", "-c", _LIST_DEVICES],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
    )
    if asked.returncode:
        raise UserError(f"JAX cannot list this machine's devices:\n{asked.stderr}")
    platform, count = asked.stdout.split()[-2:]
    return platform, int(count)


class Worker:
    """Does one task at a time. Its process starts with the first, and again after a crash."""

    def __init__(self, number: int, share: Share, inheritance: Inheritance) -> None:
        self.number, self._arguments = number, (number, share, inheritance)
        self.family: str | None = None  # Of the last job that it was given.
        self._process: Any = None
        self._busy = False

    def begin(self, task: Task) -> None:
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        self._busy = True
        with suppress(ConnectionError):  # If it has died, `outcome` says so.
            self.connection.send_bytes(cloudpickle.dumps(task))

    def outcome(self) -> Any:
        """What the task returned, or else its `Failure`."""
        try:
            outcome, self._busy = self.connection.recv(), False
            return outcome
        except (EOFError, ConnectionError):
            process, self._process = self._process, None
            process.join()
            if process.exitcode < 0:
                return Failure(f"Its process got {signal.Signals(-process.exitcode).name}.")
            return Failure(f"Its process ended with status {process.exitcode}.")

    def stop(self) -> None:
        """A run that is training saves first."""
        if self._process:
            self.connection.close()
            if self._busy:
                self._process.terminate()

    def join(self) -> None:
        if self._process:
            self._process.join()


def first_done(workers: list[Worker]) -> Worker:
    ready = wait([worker.connection for worker in workers])
    return next(worker for worker in workers if worker.connection in ready)


class _Numbered(io.TextIOBase):
    """Standard error, with the worker's number before each line."""

    def __init__(self, number: int) -> None:
        self._number, self._stream = number, sys.stderr

    def write(self, text: str) -> int:
        for line in filter(str.strip, text.splitlines()):
            self._stream.write(f"[{self._number}] {line}\n")
        return len(text)


def _serve(connection: Connection, number: int, share: Share, inheritance: Inheritance) -> None:
    def exit_after_parent() -> None:
        wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()
    sys.stderr = _Numbered(number)
    if share.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = share.gpu
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, share.cores)
    reused = LastUsed()
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):  # The sweep is stopping.
        inheritance.take()
        while True:
            connection.send(attempt(pickle.loads(connection.recv_bytes()), reused))
