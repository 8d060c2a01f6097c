"""What an image holds, whatever its name."""

import hashlib

from fscil_jax.data.dataset import Decoded, Examples, ImageStore, Joined, Listed
from fscil_jax.data.pipeline import for_each_row


def digests(examples: Examples) -> list[bytes]:
    """Of each image's bytes as they are stored: a file's, or else its pixels'."""
    source = examples.source

    def digest(row: int) -> bytes:
        stored = source.encoded(row) if _is_encoded(source, row) else source.open(row).tobytes()
        return hashlib.sha256(stored).digest()

    return for_each_row(digest, examples, "Identifying images")


def _is_encoded(source: ImageStore, row: int) -> bool:
    if isinstance(source, Listed):
        return isinstance(source.items[row], str)
    return not isinstance(source, Decoded | Joined)
