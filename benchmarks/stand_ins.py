"""Images that cost what real ones do, so that benchmarks need no data set."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fscil_jax.data import images
from fscil_jax.data.dataset import Examples, ImageStore


@dataclass(frozen=True)
class Repeated(ImageStore):
    """One JPEG file's contents, decoded anew for every row."""

    file: bytes

    def encoded(self, row: int) -> bytes:
        return self.file

    def open(self, row: int, *, least_side: int | None = None) -> Image.Image:
        return images.decode(io.BytesIO(self.file), "stand-in", least_side=least_side)


def photo(width: int, height: int) -> Image.Image:
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("china.jpg")).resize((width, height))


def examples(count: int, classes: int, view_size: int) -> Examples:
    """A 32 px image for a 32 px view, and otherwise a photo of ImageNet's usual 500x375."""
    size = (32, 32) if view_size == 32 else (500, 375)
    photo(*size).save(file := io.BytesIO(), "JPEG", quality=90)
    return Examples.of(Repeated(file.getvalue()), np.arange(count) * classes // count, [""] * count)


def names(classes: int) -> list[str]:
    return list(map(str, range(classes)))
