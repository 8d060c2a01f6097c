"""Whether a backbone is being traced for export, where only ordinary operations will do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_portable = ContextVar("portable", default=False)


def is_portable() -> bool:
    return _portable.get()


@contextmanager
def portable() -> Iterator[None]:
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)
