"""What an image holds, whatever its name: its identity, its copies and its depth."""

import hashlib
import io
import os
import weakref
from collections import Counter
from typing import Any

import numpy as np

from fscil_jax.core.errors import UserError
from fscil_jax.data import images
from fscil_jax.data.dataset import Decoded, Examples, ImageStore, Joined, Listed
from fscil_jax.data.pipeline import Loader, each_row

_SHRUNK_SIDE = 64  # Pixels.
_WORTH_THREADS = 2**14  # Bytes. With smaller images, threads only contend for the interpreter.


# By a source's identity, by what was learnt, and by row. Sources hold lists, so cannot be keys.
_KNOWN: dict[int, dict[object, dict[int, Any]]] = {}


def digests(examples: Examples) -> list[bytes]:
    """Of each image as it is stored: a file's bytes, or an array's shape and values."""
    source, known = examples.source, _known(examples.source, "stored")

    def digest(row: int) -> bytes:
        if row not in known:
            known[row] = _digest(_stored(source, row))
        return known[row]

    return list(each_row(digest, examples, "Identifying images", threaded=False))


def feature_keys(examples: Examples, loader: Loader, *, afresh: bool = False) -> list[bytes]:
    """For each image, a key of what the view is given. `afresh` reads the files again."""
    source = examples.source
    if isinstance(source, Joined):
        keys: dict[int, bytes] = {}
        for inside, part in source.divide(examples.rows):
            found = feature_keys(part, loader, afresh=afresh)
            keys.update(zip(np.flatnonzero(inside).tolist(), found, strict=True))
        return [keys[at] for at in range(len(examples))]
    now = (_digest(_stored(source, row)) for row in examples.rows.tolist())
    viewed = bytes([loader.is_decoded(examples)])
    return [digest[:16] + viewed for digest in (now if afresh else digests(examples))]


def copy_keys(*parts: Examples) -> list[list[bytes]]:
    """For each image of each part, a key that it shares with those of the same pixels alone."""
    # JPEGs decode several times faster at a smaller size, but then match no other format.
    jpegs = all(name.lower().endswith((".jpg", ".jpeg")) for part in parts for name in part.ids)
    side = _SHRUNK_SIDE if jpegs else None
    tops = [_pixel_digests(part, side, whole=False) for part in parts]
    counts = Counter(key for keys in tops for key in keys)
    for part, keys in zip(parts, tops, strict=True):
        alike = np.flatnonzero([counts[key] > 1 for key in keys])
        for at, key in zip(alike, _pixel_digests(part[alike], side, whole=True), strict=True):
            keys[at] = key
    return tops


def copies_across(train: Examples, test: Examples) -> dict[int, tuple[str, str]]:
    """By the row of each training image that is a test image too: its ids as the two."""
    trained, tested = copy_keys(train, test)
    id_of = dict(zip(tested, test.ids, strict=True))
    rows = zip(train.rows.tolist(), train.ids, trained, strict=True)
    return {row: (id_of[key], name) for row, name, key in rows if key in id_of}


def bits_in_use(*parts: Examples) -> int | None:
    """The most that any 16-bit image needs, of those that were searched for copies."""
    known = ((_known(part.source, "bits"), part.rows.tolist()) for part in parts)
    return max((bits[row] for bits, rows in known for row in rows if row in bits), default=None)


def _pixel_digests(examples: Examples, side: int | None, *, whole: bool) -> list[bytes]:
    """Of the `whole` pictures, or of their top lines, which are often quicker to decode."""
    source = examples.source
    of_stored, bits = _known(source, "stored"), _known(source, "bits")
    of_top, of_whole = _known(source, ("top", side)), _known(source, ("whole", side))
    wanted = of_whole if whole else of_top

    def learn(row: int) -> int:
        try:
            stored = _stored(source, row)
            of_stored[row] = _digest(stored)
            line = images.top_line(stored) if isinstance(stored, bytes) and not whole else None
            if line is None:
                if isinstance(stored, bytes):
                    image = images.decode(io.BytesIO(stored), "", least_side=side)
                else:
                    image = source.open(row)
                of_whole[row] = _digest(np.asarray(image))
                if images.LEVELS in image.info:
                    bits[row] = images.fewest_bits(image.info[images.LEVELS])
                line = image.crop((0, 0, image.width, 1)).tobytes()
            of_top[row] = _digest(line)
            return len(stored)
        except UserError:  # It is like no other image. Whoever opens it next names it.
            of_top[row] = of_whole[row] = f"{id(source)}/{row}".encode()
            return 0

    rows = examples.rows.tolist()
    if len(new := examples[np.flatnonzero([row not in wanted for row in rows])]):
        large = learn(new.rows[0]) > _WORTH_THREADS
        list(each_row(learn, new[1:], "Finding copies", threaded=large))
    return [wanted[row] for row in rows]


def _known(source: ImageStore, kind: object) -> dict[int, Any]:
    if id(source) not in _KNOWN:
        _KNOWN[id(source)] = {}
        weakref.finalize(source, _KNOWN.pop, id(source), None)
    return _KNOWN[id(source)].setdefault(kind, {})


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
    if isinstance(item, np.ndarray):
        return item
    image = source.open(row)
    return np.asarray(image.info.get(images.LEVELS, image))


def _digest(stored: bytes | np.ndarray) -> bytes:
    if isinstance(stored, np.ndarray):
        stored = str(stored.shape).encode() + stored.tobytes()
    return hashlib.sha256(stored).digest()
