"""Finding images that cannot be read, and test images that are also trained on."""

import hashlib
import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from fscil_jax.data.dataset import Decoded, Examples, Listed
from fscil_jax.data.pipeline import for_each_row
from fscil_jax.errors import UserError


def unreadable(examples: Examples) -> dict[int, str]:
    """By position, why an image does not decode. Every one is opened."""

    def fault(row: int) -> str | None:
        try:
            examples.source.open(row, least_side=1)
        except UserError as error:
            return str(error)
        return None

    return {
        at: why for at, why in enumerate(for_each_row(fault, examples, "Checking images")) if why
    }


def sizes(examples: Examples) -> list[int | None]:
    """Of each file, without opening it: 0 if it is missing, and None for what is not a file."""

    def size(path: Any) -> int | None:
        with suppress(OSError):
            return os.stat(path).st_size if isinstance(path, str) else None  # noqa: PTH116
        return 0

    source = examples.source
    return (
        [size(source.items[row]) for row in examples.rows]
        if isinstance(source, Listed)
        else [None] * len(examples)
    )


def suspects(
    train: Examples, test: Examples, known: list[list[int | None]] | None = None
) -> list[Examples]:
    """Of each, the images that could be in the other too, for all that their `sizes` tell."""
    known = known or [sizes(train), sizes(test)]
    common = (set(known[0]) & set(known[1])) - {0}
    return [
        part[np.flatnonzero([size in common for size in own])]
        for part, own in zip((train, test), known, strict=True)
    ]


def copies(train: Examples, test: Examples) -> list[tuple[str, str]]:
    """The ids of each test image and a training image with the same bytes."""
    if not (len(train) and len(test)):
        return []
    trained = dict(
        zip(for_each_row(_digest(train), train, "Comparing images"), train.ids, strict=True)
    )
    tested = zip(for_each_row(_digest(test), test, "Comparing images"), test.ids, strict=True)
    return [(name, trained[digest]) for digest, name in tested if digest and digest in trained]


def describe_copies(found: list[tuple[str, str]]) -> str:
    return (
        f"Test images that are also among the training images: {len(found):,}. "
        f"For example, {found[0][0]} is {found[0][1]}."
    )


def _digest(examples: Examples) -> Callable[[int], Hashable]:
    source = examples.source

    def digest(row: int) -> bytes | None:
        in_memory = isinstance(source, Decoded) or (
            isinstance(source, Listed) and not isinstance(source.items[row], str)
        )
        with suppress(OSError, UserError):  # Whoever reads it next names it.
            return hashlib.sha256(
                source.open(row).tobytes() if in_memory else source.encoded(row)
            ).digest()
        return None

    return digest
