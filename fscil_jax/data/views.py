"""What the backbone sees of an image, in training and in testing.

Resizing happens on the host. Shifts and flips are drawn on the host, so that they do not depend
on the devices, and applied on the device by `training.pixels`.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from fscil_jax.core.options import Options
from fscil_jax.data import images

SHIFT = 4  # Pixels of black padding on each side before a random crop.
_LEAST_DECODED = 320  # Pixels. So only photos of twice this are decoded smaller.

NORMALISATIONS = {  # Mean and deviation by channel, for pixels in [0, 1].
    "cifar": ((0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "half": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "unit": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
}

Normalisation = Annotated[
    Literal["auto", "cifar", "imagenet", "half", "unit"]
    | tuple[float, float, float, PositiveFloat, PositiveFloat, PositiveFloat],
    BeforeValidator(lambda v: v.strip("()[]").split(",") if isinstance(v, str) and "," in v else v),
]

Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str) else () if v is None else v),
]


class View(Options):
    """Fields left at "auto" are filled in before a run starts, and recorded with it."""

    size: Annotated[int, Field(ge=16, le=1024)] = 32
    """The side of the image that the backbone sees."""
    fit: Literal["auto", "stretch", "stretch_crop", "crop"] = "stretch"
    """`stretch` resizes to that square. `stretch_crop` resizes to a square of `resize`, and `crop`
    the short side to it; both then take the centre."""
    resize: Annotated[int, Field(le=2048)] | None = None
    """The side before a centre crop. By default 8/7 of `size`."""
    interpolation: Literal["auto", "bilinear", "bicubic"] = "bilinear"
    """`bilinear` or `bicubic`."""
    augment: Literal["none", "shift", "shift_flip", "crop_flip"] = "shift_flip"
    """`shift` (up to 4 px), `shift_flip`, `crop_flip` (random resized crop) or `none`. The cached
    features of a frozen backbone are not augmented."""
    transforms: Names = ()
    """More augmentations by name, in order."""
    normalisation: Normalisation = "imagenet"
    """`imagenet`, `cifar`, `half`, `unit` (pixels in [0, 1]), or three means and three
    deviations."""
    quick_decoding: bool = True
    """Decode a JPEG at a half, a quarter or an eighth of its size, if that leaves the view enough
    pixels and at least 320 a side."""
    crop_from: Annotated[int, Field(ge=16, le=2048)] | None = None
    """With `crop_flip`, shrink training images to this short side, and decode them only once."""
    bits: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits of a 16-bit image are in use. By default a new run takes the fewest of 8, 12
    and 16 that hold the values of all its images."""

    @model_validator(mode="after")
    def _the_crop_fits(self) -> "View":
        if self.enlarged < self.size:
            raise ValueError("resize must be at least size")
        return self

    def following(self, fields: Mapping[str, Any]) -> "View":
        """With these values wherever it is "auto". `resize` goes with `fit`."""
        filled = {name: fields[name] for name, own in self if own == "auto" and name in fields}
        if "fit" in filled and self.resize is None and fields.get("size", self.size) == self.size:
            filled["resize"] = fields.get("resize")
        return self.model_copy(update=filled)

    @property
    def is_open(self) -> bool:
        return "auto" in (self.fit, self.interpolation, self.normalisation)

    @property
    def enlarged(self) -> int:
        """The size before a centre crop: by default 96 for 84, and 256 for 224."""
        return self.resize or round(self.size * 8 / 7)

    @property
    def least_side(self) -> int | None:
        """The short side down to which a large JPEG may be shrunk as it is decoded."""
        # The smallest random crop has a quarter of the side.
        for_crops = self.crop_from or 4 * self.size * (self.fit != "crop")
        needed = max(_LEAST_DECODED, self.enlarged, for_crops * self.crops)
        return needed if self.quick_decoding else None

    @property
    def shifts(self) -> bool:
        return self.augment in ("shift", "shift_flip")

    @property
    def flips(self) -> bool:
        return self.augment in ("shift_flip", "crop_flip")

    @property
    def crops(self) -> bool:
        return self.augment == "crop_flip"

    @property
    def mean_and_deviation(self) -> Float[np.ndarray, "2 3"]:
        named = isinstance(self.normalisation, str)
        values = NORMALISATIONS[str(self.normalisation)] if named else self.normalisation
        return np.reshape(values, (2, 3))

    def at_depth(self, image: Image.Image) -> Image.Image:
        levels = image.info.get(images.LEVELS)
        return images.from_levels(levels, self.bits) if self.bits and levels is not None else image

    def for_testing(self, image: Image.Image) -> Image.Image:
        if self.fit == "stretch":
            return self._resize(image, self.size, self.size)
        return _centre(self._enlarge(image), self.size)

    def with_margin(self, image: Image.Image) -> Image.Image:
        """The test view and what was cropped from around it, so that it can be viewed again."""
        return _centre(self._enlarge(image), self.enlarged)

    def _enlarge(self, image: Image.Image) -> Image.Image:
        if self.fit == "stretch_crop":
            return self._resize(image, self.enlarged, self.enlarged)
        return self._resize_short_side(image, self.enlarged)

    def for_cropping(self, image: Image.Image) -> Image.Image:
        """What all of an image's random crops are cut from."""
        image = self.to_crop_from(image)
        if self.fit == "crop" and min(image.size) != self.enlarged:
            return self._resize_short_side(image, self.enlarged)
        return image

    def random_crop(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        return self._resize(image.crop(random_box(*image.size, rng)), self.size, self.size)

    def to_crop_from(self, image: Image.Image) -> Image.Image:
        shrinks = self.crop_from and min(image.size) > self.crop_from
        return self._resize_short_side(image, self.crop_from or 0) if shrinks else image

    def draw_jitter(self, count: int, rng: np.random.Generator) -> Int[np.ndarray, "count 3"]:
        """For each image: rows to shift by, columns to shift by, and whether to flip."""
        shift = SHIFT * self.shifts
        flip = int(self.flips)
        low, high = (-shift, -shift, 0), (shift, shift, flip)
        return rng.integers(low, high, size=(count, 3), endpoint=True, dtype=np.int32)

    def _resize(self, image: Image.Image, width: int, height: int) -> Image.Image:
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])

    def _resize_short_side(self, image: Image.Image, target: int) -> Image.Image:
        short = min(image.size)
        if max(image.size) > 16 * short:  # Enlarging a sliver whole could take gigabytes.
            width, height = (min(side, 16 * short) for side in image.size)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return self._resize(image, image.width * target // short, image.height * target // short)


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
