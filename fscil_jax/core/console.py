"""What a person watching a run sees. It goes to stderr, leaving stdout for results."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from fscil_jax.core.text import printable_lines

_muted = False


def mute() -> None:
    """Say nothing from now on: one host speaks for all."""
    global _muted
    _muted = True


@contextmanager
def muted() -> Iterator[None]:
    global _muted
    before, _muted = _muted, True
    try:
        yield
    finally:
        _muted = before


def say(message: str) -> None:
    if not _muted:
        tqdm.write(printable_lines(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"WARNING: {message}")


def progress(description: str, total: int, *, unit: str, done: int = 0) -> "tqdm[Any]":
    """A bar with the time left. Short jobs show none, and a log file gets a line a minute."""
    interval = 0.2 if sys.stderr.isatty() else 60
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        disable=_muted,
        delay=2,
        mininterval=interval,
        maxinterval=2 * interval,
        smoothing=0.05,
    )
