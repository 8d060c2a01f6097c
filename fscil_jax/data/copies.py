"""Keeping the copies of an image on one side of a split. A copy has the same pixels."""

from fscil_jax.data.contents import pixel_digests
from fscil_jax.data.dataset import Examples

_SHRUNK_SIDE = 64  # Pixels.


def keys(*parts: Examples) -> list[list[bytes]]:
    """For each image of each part, a key that it shares with its copies alone."""
    # JPEGs decode several times faster at a smaller size, but then match no other format.
    jpegs = all(name.lower().endswith((".jpg", ".jpeg")) for part in parts for name in part.ids)
    return [pixel_digests(part, least_side=_SHRUNK_SIDE if jpegs else None) for part in parts]


def across(train: Examples, test: Examples) -> dict[int, tuple[str, str]]:
    """By the row of each training image that is a test image too: its ids as the two."""
    trained, tested = keys(train, test)
    id_of = dict(zip(tested, test.ids, strict=True))
    rows = zip(train.rows.tolist(), train.ids, trained, strict=True)
    return {row: (id_of[key], name) for row, name, key in rows if key in id_of}
