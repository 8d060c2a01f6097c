"""AutoAugment and RandAugment (Cubuk et al. 2019 and 2020), with torchvision's magnitudes."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from pydantic import Field

from fscil_jax.data.augment.base import Augmentation
from fscil_jax.data.augment.simple import GREY

Operation = Callable[[Image.Image, float], Image.Image]  # At a strength from -1 to 1.


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=GREY)


OPERATIONS: dict[str, Operation] = {
    "shear_x": lambda x, s: _affine(x, 1, 0.3 * s, 0, 0, 1, 0),
    "shear_y": lambda x, s: _affine(x, 1, 0, 0, 0.3 * s, 1, 0),
    "shift_x": lambda x, s: _affine(x, 1, 0, int(150 / 331 * x.width * s), 0, 1, 0),
    "shift_y": lambda x, s: _affine(x, 1, 0, 0, 0, 1, int(150 / 331 * x.height * s)),
    "rotate": lambda x, s: x.rotate(30 * s, fillcolor=GREY),
    "brightness": lambda x, s: ImageEnhance.Brightness(x).enhance(1 + 0.9 * s),
    "colour": lambda x, s: ImageEnhance.Color(x).enhance(1 + 0.9 * s),
    "contrast": lambda x, s: ImageEnhance.Contrast(x).enhance(1 + 0.9 * s),
    "sharpness": lambda x, s: ImageEnhance.Sharpness(x).enhance(1 + 0.9 * s),
    "posterise": lambda x, s: ImageOps.posterize(x, 8 - round(4 * abs(s))),
    "solarise": lambda x, s: ImageOps.solarize(x, round(255 * (1 - abs(s)))),
    "autocontrast": lambda x, s: ImageOps.autocontrast(x),
    "equalise": lambda x, s: ImageOps.equalize(x),
    "invert": lambda x, s: ImageOps.invert(x),
    "identity": lambda x, s: x,
}

# The paper's tables. A row has two operations, each with its chance and its magnitude out of 9.
POLICIES = {
    "cifar": """
        invert .1 0        contrast .2 6
        rotate .7 2        shift_x .3 9
        sharpness .8 1     sharpness .9 3
        shear_y .5 8       shift_y .7 9
        autocontrast .5 0  equalise .9 0
        shear_y .2 7       posterise .3 7
        colour .4 3        brightness .6 7
        sharpness .3 9     brightness .7 9
        equalise .6 0      equalise .5 0
        contrast .6 7      sharpness .6 5
        colour .7 7        shift_x .5 8
        equalise .3 0      autocontrast .4 0
        shift_y .4 3       sharpness .2 6
        brightness .9 6    colour .2 8
        solarise .5 2      invert 0 0
        equalise .2 0      autocontrast .6 0
        equalise .2 0      equalise .6 0
        colour .9 9        equalise .6 0
        autocontrast .8 0  solarise .2 8
        brightness .1 3    colour .7 0
        solarise .4 5      autocontrast .9 0
        shift_y .9 9       shift_y .7 9
        autocontrast .9 0  solarise .8 3
        equalise .8 0      invert .1 0
        shift_y .7 9       autocontrast .9 0""",
    "imagenet": """
        posterise .4 8     rotate .6 9
        solarise .6 5      autocontrast .6 0
        equalise .8 0      equalise .6 0
        posterise .6 7     posterise .6 6
        equalise .4 0      solarise .2 4
        equalise .4 0      rotate .8 8
        solarise .6 3      equalise .6 0
        posterise .8 5     equalise 1 0
        rotate .2 3        solarise .6 8
        equalise .6 0      posterise .4 6
        rotate .8 8        colour .4 0
        rotate .4 9        equalise .6 0
        equalise 0 0       equalise .8 0
        invert .6 0        equalise 1 0
        colour .6 4        contrast 1 8
        rotate .8 8        colour 1 2
        colour .8 8        solarise .8 7
        sharpness .4 7     invert .6 0
        shear_x .6 5       equalise 1 0
        colour .4 0        equalise .6 0
        equalise .4 0      solarise .2 4
        solarise .6 5      autocontrast .6 0
        invert .6 0        equalise 1 0
        colour .6 4        contrast 1 8
        equalise .8 0      equalise .6 0""",
}
_PAIRS = {name: np.reshape(table.split(), (-1, 2, 3)).tolist() for name, table in POLICIES.items()}
_FOR_RANDAUGMENT = [name for name in OPERATIONS if name != "invert"]


class AutoAugment(Augmentation):
    """One of a policy's 25 pairs of operations."""

    policy: Literal["cifar", "imagenet"] = "cifar"
    """`cifar` or `imagenet` (Cubuk et al. 2019)."""

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        pairs = _PAIRS[self.policy]
        for name, chance, magnitude in pairs[rng.integers(len(pairs))]:
            if rng.random() < float(chance):
                image = _either_way(name, image, int(magnitude) / 9, rng)
        return image


class RandAugment(Augmentation):
    """So many `operations`, drawn with replacement, at one `magnitude` out of 30."""

    operations: Annotated[int, Field(ge=1, le=16)] = 2
    """How many operations are applied (Cubuk et al. 2020)."""
    magnitude: Annotated[float, Field(ge=0, le=30)] = 9
    """Their strength, out of 30."""

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        for which in rng.integers(len(_FOR_RANDAUGMENT), size=self.operations):
            image = _either_way(_FOR_RANDAUGMENT[which], image, self.magnitude / 30, rng)
        return image


def _either_way(
    name: str, image: Image.Image, strength: float, rng: np.random.Generator
) -> Image.Image:
    return OPERATIONS[name](image, strength if rng.random() < 0.5 else -strength)
