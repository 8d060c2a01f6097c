"""Colour jitter, greyscale and Cutout. The defaults are those of SimCLR, SAVC and ALICE."""

from typing import Annotated

import numpy as np
from PIL import Image, ImageEnhance
from pydantic import Field

from fscil_jax.core.options import Proportion
from fscil_jax.data.augment.base import Augmentation

GREY = (128, 128, 128)


class ColourJitter(Augmentation):
    """Each strength s gives a factor in [1 - s, 1 + s]; `hue` is a share of the colour wheel."""

    chance: Proportion = 0.8
    """The chance that an image is changed."""
    brightness: Proportion = 0.4
    """The most that this factor differs from 1."""
    contrast: Proportion = 0.4
    """The most that this factor differs from 1."""
    saturation: Proportion = 0.4
    """The most that this factor differs from 1."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The largest turn, as a share of the colour wheel."""

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        if rng.random() >= self.chance:
            return image
        enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
        strengths = self.brightness, self.contrast, self.saturation, self.hue
        for which in rng.permutation(4):
            if amount := rng.uniform(-1, 1) * strengths[which]:
                image = (
                    enhancers[which](image).enhance(1 + amount)
                    if which < 3
                    else _turn_hue(image, amount)
                )
        return image


class Greyscale(Augmentation):
    chance: Proportion = 0.2
    """The chance that an image loses its colour."""

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        return image.convert("L").convert("RGB") if rng.random() < self.chance else image


class Cutout(Augmentation):
    """A grey square, centred anywhere in the image (DeVries and Taylor 2017)."""

    side: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The side of a grey square, as a share of the image's."""

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        side = round(self.side * image.width)
        left, top = (rng.integers(image.size) - side // 2).tolist()
        image = image.copy()
        image.paste(GREY, (left, top, left + side, top + side))
        return image


def _turn_hue(image: Image.Image, turns: float) -> Image.Image:
    hue, *others = image.convert("HSV").split()
    wheel = ((np.arange(256) + round(255 * turns)) % 255).astype(
        np.uint8
    )  # Pillow's has 255 steps.
    turned = Image.frombytes("L", hue.size, hue.tobytes().translate(wheel.tobytes()))
    return Image.merge("HSV", [turned, *others]).convert("RGB")
