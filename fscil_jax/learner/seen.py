"""Which images a learner has learnt from, by their contents."""

import hashlib
from pathlib import Path

import numpy as np
from jaxtyping import UInt64

from fscil_jax.core.console import muted, progress
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples
from fscil_jax.data.sources.opening import open_dataset
from fscil_jax.learner import given
from fscil_jax.learner.model import Model
from fscil_jax.storage.schemas import Manifest, Seen

Digests = UInt64[np.ndarray, " k"]


def digests(model: Model, *parts: Examples) -> Digests:
    """Of the pixels that the backbone gets, so a file, its array and a lossless copy agree."""
    found: list[bytes] = []
    with progress("Identifying images", sum(map(len, parts)), unit="image") as bar:
        for batch in (raw for part in parts for raw in model.loader.single_pass(part, 64)):
            found += (hashlib.sha256(image.tobytes()).digest()[:8] for image in batch.pixels)
            bar.update(len(batch.pixels))
    return np.frombuffer(b"".join(found), "<u8")


def with_shots(seen: Seen | None, model: Model, *shots: Examples) -> Seen | None:
    return seen and seen._replace(shots=np.union1d(seen.shots, digests(model, *shots)))


def from_data(model: Model, manifest: Manifest) -> Seen:
    """For a folder without `seen.npz`: all training images of its data, and its shots' files."""
    data = model.settings.data
    if not (data.generated or data.location.exists()):
        raise UserError(
            "This learner has no record of the images that it learnt from, so calibrate must "
            f"compare with its data, which is not at {data.location}. Put the data there."
        )
    with muted():
        train = open_dataset(data).train
    files = [
        name for session in manifest.sessions for name in session.shots if Path(name).is_file()
    ]
    return Seen(digests(model, train), digests(model, given.unlabelled(files)))
