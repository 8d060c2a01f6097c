"""One command at a time in a run folder, without a dead one ever blocking it."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import filelock
from etils import epath

from fscil_jax.core import paths
from fscil_jax.core.console import say
from fscil_jax.core.errors import UserError
from fscil_jax.storage import files

NAME = ".lock"
HEARTBEAT_SECONDS = 5.0


@contextmanager
def held(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Hold `folder`. The yielded function raises if another command has since taken it over."""
    with (_lease if paths.is_remote(folder) else _file_lock)(folder) as check:
        yield check


def _busy(folder: epath.Path) -> UserError:
    return UserError(
        f"Another command is running in {folder}. Wait for it, or choose another --workdir."
    )


@contextmanager
def _file_lock(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """The operating system releases this lock when its process dies."""
    lock = filelock.FileLock(folder / NAME, blocking=False)
    with files.writing(folder):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise _busy(folder) from None
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _lease(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """A bucket has no locks, so the holder keeps rewriting a file. If that stops, it is dead.

    No clocks are compared, so they need not agree between machines.
    """
    file = folder / NAME / "lease"  # In a folder of its own, whose listing is never cached.
    token, released, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def read() -> str:
        try:
            return file.read_text()
        except FileNotFoundError:
            return ""

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(Exception):  # A passing network fault must not end the heartbeat.
                if not read().startswith(token):
                    return lost.set()
                file.write_text(f"{token} {uuid.uuid4().hex}")

    def check() -> None:
        if lost.is_set():
            raise _busy(folder)

    if seen := read():
        say(f"Checking whether the command that last used {folder} is still running.")
        for _ in range(8):
            time.sleep(HEARTBEAT_SECONDS / 2)
            if read() not in (seen, ""):
                raise _busy(folder)
    with files.writing(folder):
        file.write_text(token)
    time.sleep(HEARTBEAT_SECONDS / 2)  # Of two commands started together, the later write wins.
    if read() != token:
        raise _busy(folder)
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        released.set()
        heart.join()
        if read().startswith(token):
            file.unlink()
