"""What an image holds, whatever its name. Each file is read once a process."""

import hashlib
import io
import os
import weakref

import numpy as np

from fscil_jax.core.console import progress
from fscil_jax.core.errors import UserError
from fscil_jax.data import images
from fscil_jax.data.dataset import Decoded, Examples, ImageStore, Joined, Listed
from fscil_jax.data.pipeline import for_each_row

# By a source's identity, by what was hashed, and by row.
_CACHE: dict[int, dict[object, dict[int, bytes]]] = {}


def digests(examples: Examples) -> list[bytes]:
    """Of each image as it is stored: a file's bytes, or an array's shape and values."""
    source, known = examples.source, _known(examples.source, "stored")
    rows = examples.rows.tolist()
    # On one thread: with small files, several would only contend for the interpreter.
    with progress("Identifying images", len(rows), unit="image") as bar:
        for row in rows:
            if row not in known:
                known[row] = _digest(_stored(source, row))
            bar.update()
    return [known[row] for row in rows]


def pixel_digests(examples: Examples, *, least_side: int | None = None) -> list[bytes]:
    """Equal for images with the same pixels, in whatever format. They are never stored."""
    source = examples.source
    of_stored, known = _known(source, "stored"), _known(source, ("pixels", least_side))
    if isinstance(source, Decoded):
        return digests(examples)

    def learn(row: int) -> None:
        try:
            stored = _stored(source, row)
            of_stored[row] = _digest(stored)
            if isinstance(stored, bytes):
                stored = np.asarray(images.decode(io.BytesIO(stored), "", least_side=least_side))
            elif stored.shape[2:] != (3,):
                stored = np.asarray(images.load(stored))
            known[row] = _digest(stored)
        except UserError:  # It is like no other image. Whoever opens it next names it.
            known[row] = f"{id(source)}/{row}".encode()

    rows = examples.rows.tolist()
    for_each_row(learn, examples[np.flatnonzero([r not in known for r in rows])], "Finding copies")
    return [known[row] for row in rows]


def _known(source: ImageStore, kind: object) -> dict[int, bytes]:
    if id(source) not in _CACHE:  # Sources hold lists and arrays, so they cannot be keys.
        _CACHE[id(source)] = {}
        weakref.finalize(source, _CACHE.pop, id(source), None)
    return _CACHE[id(source)].setdefault(kind, {})


def _stored(source: ImageStore, row: int) -> bytes | np.ndarray:
    if isinstance(source, Joined):
        ((_, found),) = source.divide(np.array([row]))
        return _stored(found.source, found.rows[0])
    if isinstance(source, Decoded):
        return source.pixels[np.array([row])][0]
    if not isinstance(source, Listed):
        return source.encoded(row)
    item = source.items[row]
    if isinstance(item, str | os.PathLike):
        return images.read_bytes(item)
    return item if isinstance(item, np.ndarray) else np.asarray(source.open(row))


def _digest(stored: bytes | np.ndarray) -> bytes:
    if isinstance(stored, np.ndarray):
        stored = str(stored.shape).encode() + stored.tobytes()
    return hashlib.sha256(stored).digest()
