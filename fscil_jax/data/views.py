"""What the backbone sees of an image, in training and in testing.

Resizing happens on the host. Shifts and flips are drawn on the host, so that they do not depend
on the devices, and applied on the device by `training.pixels`.
"""

import math
from typing import Annotated, Literal

import numpy as np
from jaxtyping import Int
from PIL import Image
from pydantic import Field

from fscil_jax.options import Options

SHIFT = 4  # Pixels of black padding on each side before a random crop.

NORMALISATIONS = {  # Mean and deviation by channel, for pixels in [0, 1].
    "cifar": ((0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "half": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


class View(Options):
    size: Annotated[int, Field(ge=16, le=1024)] = 32
    fit: Literal["stretch", "stretch_crop", "crop"] = "stretch"
    augment: Literal["none", "shift", "shift_flip", "crop_flip"] = "shift_flip"
    normalisation: Literal["cifar", "imagenet", "half"] = "imagenet"

    @property
    def enlarged(self) -> int:
        """The size before a centre crop: 96 for 84, and 256 for 224."""
        return round(self.size * 8 / 7)

    def for_testing(self, image: Image.Image) -> Image.Image:
        if self.fit == "stretch":
            return _resize(image, self.size, self.size)
        return _centre(self._enlarge(image), self.size)

    def with_margin(self, image: Image.Image) -> Image.Image:
        """The test view and what was cropped from around it, so that it can be viewed again."""
        return _centre(self._enlarge(image), self.enlarged)

    def _enlarge(self, image: Image.Image) -> Image.Image:
        if self.fit == "stretch_crop":
            return _resize(image, self.enlarged, self.enlarged)
        return _resize_short_side(image, self.enlarged)

    def for_training(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        if self.augment != "crop_flip":
            return self.for_testing(image)
        if self.fit == "crop":
            image = _resize_short_side(image, self.enlarged)
        return _resize(image.crop(random_box(*image.size, rng)), self.size, self.size)

    def draw_jitter(self, count: int, rng: np.random.Generator) -> Int[np.ndarray, "count 3"]:
        """For each image: rows to shift by, columns to shift by, and whether to flip."""
        shift = SHIFT if self.augment.startswith("shift") else 0
        flip = int(self.augment.endswith("flip"))
        low, high = (-shift, -shift, 0), (shift, shift, flip)
        return rng.integers(low, high, size=(count, 3), endpoint=True, dtype=np.int32)


def random_box(width: int, height: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """8 to 100 % of the area at an aspect of 3/4 to 4/3, or the centre if ten tries do not fit."""
    for _ in range(10):
        area = width * height * rng.uniform(0.08, 1)
        aspect = (4 / 3) ** rng.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1))
            return left, top, left + w, top + h
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def _centre(image: Image.Image, size: int) -> Image.Image:
    left, top = (round((side - size) / 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))


def _resize(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _resize_short_side(image: Image.Image, target: int) -> Image.Image:
    short = min(image.size)
    if max(image.size) > 16 * short:  # Enlarging a sliver whole could take gigabytes.
        width, height = (min(side, 16 * short) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    return _resize(image, image.width * target // short, image.height * target // short)
