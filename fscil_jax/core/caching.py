"""What one run leaves for the next in the same process, such as in a sweep."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class LastUsed:
    """Keeps the last value of each kind, so that memory does not grow with the number of runs."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, Any]] = {}

    def get(self, kind: str, key: Any, make: Callable[[], T]) -> T:
        if kind not in self._kept or self._kept[kind][0] != key:
            self._kept.pop(kind, None)
            self._kept[kind] = key, make()
        return self._kept[kind][1]
