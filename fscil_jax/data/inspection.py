"""Finding images that cannot be read."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool

from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.pipeline import for_each_row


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


def empty(examples: Examples) -> Bool[np.ndarray, " k"]:
    """Which are files that are missing or empty. None is opened."""
    source = examples.source
    items = (source.items[row] if isinstance(source, Listed) else None for row in examples.rows)
    files = (Path(item) if isinstance(item, str) else None for item in items)
    return np.array([f is not None and not (f.is_file() and f.stat().st_size) for f in files], bool)
