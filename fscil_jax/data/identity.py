"""Telling whether two runs saw the same images."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
from PIL import ImageStat

from fscil_jax.data.contents import digests
from fscil_jax.data.dataset import Examples
from fscil_jax.data.protocol import Task


def content_fingerprint(tasks: Sequence[Task]) -> str:
    """A hash of which bytes have which label and role, whatever the images' names and order."""
    total = hashlib.sha256()
    for task in tasks:
        total.update(json.dumps([task.class_names, len(task.train), len(task.test)]).encode())
        for part in (task.train, task.test):
            for label, digest in sorted(zip(part.labels.tolist(), digests(part), strict=True)):
                total.update(label.to_bytes(4) + digest)
    return total.hexdigest()[:16]


def sample_colours(examples: Examples) -> tuple[float, ...]:
    """The mean colours of a few images, by which other pictures under the same names are told."""
    rows = examples.rows[:: -(-len(examples) // 12)]
    return tuple(
        round(mean, 2) for row in rows for mean in ImageStat.Stat(examples.source.open(row)).mean
    )


def same_pictures(examples: Examples, colours: Sequence[float]) -> bool:
    # Not a hash, since JPEG decoders round differently from one version to the next.
    return np.allclose(sample_colours(examples), colours, rtol=0, atol=0.5)


def fingerprint(tasks: Sequence[Task]) -> str:
    """The same of the images' names, by which formats 1 and 2 knew their data."""
    listing = [
        [
            task.class_names,
            *([part.ids.tolist(), part.labels.tolist()] for part in (task.train, task.test)),
        ]
        for task in tasks
    ]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]


def pixel_fingerprint(task: Task) -> str:
    """The same of the pixels, whatever the images' names and order. It opens every image."""
    listing = [
        sorted(
            (label, hashlib.sha256(part.source.open(row).tobytes()).hexdigest())
            for row, label in zip(part.rows.tolist(), part.labels.tolist(), strict=True)
        )
        for part in (task.train, task.test)
    ]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
