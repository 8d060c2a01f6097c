"""Arrays that took long to compute, kept on disk for later runs.

A table is one SQLite file, so caches are merged by copying files. Whatever goes wrong with one, a
reader finds fewer rows, and never a wrong one.
"""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fscil_jax.core import machine, paths
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError

_DEFAULT_MB = 4096
_DAMAGED = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
_COLUMNS = "key, layout, data, checksum"
# Rows of a few kB fill large pages best. Checksums stand in for waiting on the disk.
_SET_UP = """
    PRAGMA page_size = 65536; PRAGMA synchronous = OFF; PRAGMA trusted_schema = OFF;
    CREATE TABLE IF NOT EXISTS arrays (key BLOB UNIQUE, layout BLOB, data BLOB, checksum INTEGER);
"""


@dataclass
class FeatureCache:
    """Tables of arrays by key, within `limit` bytes.

    The least recently used tables go first. One that has half of the limit loses its oldest rows
    instead, so that no job empties the cache.
    """

    folder: Path
    limit: int
    _has_warned: bool = False

    @classmethod
    def of_user(cls) -> "FeatureCache | None":
        megabytes = os.environ.get("FSCIL_FEATURES_MB") or str(_DEFAULT_MB)
        if not megabytes.isdecimal():
            raise UserError(f"FSCIL_FEATURES_MB must be a whole number, not {megabytes!r}.")
        folder = os.environ.get("FSCIL_FEATURES") or machine.cache_folder() / "features"
        if paths.is_remote(folder):
            raise UserError(f"FSCIL_FEATURES must be a local folder, not {folder}.")
        limit = int(megabytes) * 2**20
        return cls(paths.expanded(folder).absolute(), limit) if limit else None

    @property
    def table_limit(self) -> int:
        return self.limit // 2

    def get(self, table: str, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """Those that it has intact."""
        rows, file = [], self._file(table)
        query = f"SELECT {_COLUMNS} FROM arrays WHERE key IN ({', '.join('?' * len(keys))})"
        with suppress(OSError, sqlite3.Error):
            if file.exists():
                with _opened(file) as database:
                    rows = database.execute(query, keys).fetchall()
                os.utime(file)
        return {
            key: _array(layout, data)
            for key, layout, data, checksum in rows
            if isinstance(data, bytes) and checksum == _checksum(table, key, layout, data)
        }

    def put(self, table: str, arrays: Mapping[bytes, np.ndarray]) -> None:
        """They are on disk when it returns, so a kill loses none."""
        rows = []
        for key, array in arrays.items():
            layout = " ".join([array.dtype.str, *map(str, array.shape)]).encode()
            data = array.tobytes()
            rows.append((key, layout, data, _checksum(table, key, layout, data)))
        file, size = self._file(table), sum(array.nbytes for array in arrays.values())
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with _opened(file) as database:
                # New rows take the pages of those that go.
                if file.stat().st_size + size > self.table_limit:
                    oldest = "SELECT rowid FROM arrays ORDER BY rowid LIMIT ?"
                    database.execute(f"DELETE FROM arrays WHERE rowid IN ({oldest})", [len(rows)])
                database.executemany("REPLACE INTO arrays VALUES (?, ?, ?, ?)", rows)
            self._evict()
        except (OSError, sqlite3.Error) as error:
            if not self._has_warned:
                warn(
                    f"Cannot keep features in {self.folder} ({error}), so later runs may extract "
                    "them again. FSCIL_FEATURES names another folder."
                )
            self._has_warned = True

    def _file(self, table: str) -> Path:
        return self.folder / f"{table}.features"

    def _evict(self) -> None:
        with suppress(FileNotFoundError):  # Another process is at it.
            files, total = {file: file.stat() for file in self.folder.glob("*.features")}, 0
            for file in sorted(files, key=lambda file: -files[file].st_mtime_ns):
                if total + files[file].st_size > self.limit:
                    file.unlink()
                else:
                    total += files[file].st_size


@contextmanager
def _opened(file: Path) -> Iterator[sqlite3.Connection]:
    """For one transaction. A file that is past reading is removed, to be begun again."""
    try:
        with closing(sqlite3.connect(file, timeout=30)) as database, database:
            database.text_factory = bytes  # Damage may leave text that does not decode.
            database.executescript(_SET_UP)
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF in _DAMAGED:
            file.unlink()
        raise
    except UnicodeDecodeError as error:  # SQLite's message quotes a damaged schema.
        file.unlink()
        raise sqlite3.DatabaseError("malformed schema") from error


def _array(layout: bytes, data: bytes) -> np.ndarray:
    dtype, *shape = layout.decode().split()
    return np.frombuffer(data, dtype).reshape([*map(int, shape)])


def _checksum(table: str, key: bytes, layout: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(repr((table, key, layout)).encode()))
