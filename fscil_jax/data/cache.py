"""What would not fit in memory, kept in temporary files."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from fscil_jax.core.paths import temporary_space


class Rows:
    """Equally shaped rows, written once and read in any order."""

    def __init__(self, batches: Iterable[np.ndarray], count: int, *, memory_bytes: int) -> None:
        self._array: np.ndarray | None = None
        self._lock, self._count = threading.Lock(), count
        self.disk_bytes = 0
        filled = 0
        for batch in batches:
            if filled == 0:
                self._allocate(batch, count, memory_bytes)
            if self._array is None:
                with temporary_space():
                    self.disk_bytes += self._file.write(batch.tobytes())
                    self._file.flush()
            else:
                self._array[filled : filled + len(batch)] = batch
            filled += len(batch)

    def _allocate(self, like: np.ndarray, count: int, memory_bytes: int) -> None:
        self.row_shape, self._dtype = like.shape[1:], like.dtype
        if count * math.prod(self.row_shape) * like.itemsize <= memory_bytes:
            self._array = np.empty((count, *self.row_shape), self._dtype)
        else:
            # Not a memory map: pages read through one count as the process's memory.
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """An input worker gets its own copy, as a plain array."""
        return np.asarray, (self[np.arange(self._count)],)

    @property
    def memory_bytes(self) -> int:
        return 0 if self._array is None else self._array.nbytes

    def __getitem__(self, indices: Int[np.ndarray, " k"]) -> Shaped[np.ndarray, "k ..."]:
        if self._array is not None:
            return self._array[indices]
        rows = np.empty((len(indices), *self.row_shape), self._dtype)
        with self._lock:
            for row, index in zip(rows, indices, strict=True):
                self._file.seek(int(index) * row.nbytes)
                self._file.readinto(row.data)
        return rows


class RowCache:
    """Makes `Rows` that together keep within one memory allowance."""

    def __init__(self, memory_bytes: int, disk_bytes: int = 0) -> None:
        self._allowance, self._disk_allowance = memory_bytes, disk_bytes
        self._alive: weakref.WeakSet[Rows] = weakref.WeakSet()

    def has_room(self, size: int) -> bool:
        """For so many bytes, in memory or on disk. It is advice: `store` takes any number."""
        on_disk = sum(rows.disk_bytes for rows in self._alive)
        return size <= max(self._memory_left, self._disk_allowance - on_disk)

    @property
    def _memory_left(self) -> int:
        return self._allowance - sum(rows.memory_bytes for rows in self._alive)

    def store(self, batches: Iterable[np.ndarray], count: int) -> Rows:
        rows = Rows(batches, count, memory_bytes=self._memory_left)
        self._alive.add(rows)
        return rows


class Spool:
    """Strings of bytes, end to end in a named file that input workers share."""

    def __init__(self, records: Iterable[bytes]) -> None:
        with temporary_space(), tempfile.NamedTemporaryFile(prefix="fscil-", delete=False) as file:
            self._path = file.name
            weakref.finalize(self, Path(file.name).unlink, missing_ok=True)
            self._ends = np.cumsum([0, *map(file.write, records)])

    def __getitem__(self, row: int) -> bytes:
        start, end = self._ends[row : row + 2].tolist()
        with open(self._path, "rb", buffering=0) as file:  # noqa: PTH123  Making a Path is slower.
            return os.pread(file.fileno(), end - start, start)

    def close(self) -> None:
        Path(self._path).unlink(missing_ok=True)
