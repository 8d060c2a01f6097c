"""What an augmentation is."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Options
from fscil_jax.core.registry import REGISTRY, wrong_signature

Transform = Callable[[Image.Image, np.random.Generator], Image.Image | np.ndarray]


@REGISTRY.base_class("augmentation", lambda part: wrong_signature(part, Augmentation, "__call__"))
class Augmentation(Options):
    """An augmentation changes a training image at random. `view.transforms` chooses them."""

    @abstractmethod
    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image | np.ndarray:
        """Give another RGB image of the same size. All chance must come from `rng`."""


@dataclass(frozen=True)
class Chain:
    """Several, one after another."""

    transforms: tuple[Transform, ...]

    def __call__(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        for transform in self.transforms:
            result, shape = transform(image, rng), (image.height, image.width, 3)
            if isinstance(result, Image.Image) and (result.mode, result.size) == (
                "RGB",
                image.size,
            ):
                image = result  # The way through an array takes as long as a small operation.
            elif (pixels := np.asarray(result)).shape == shape and pixels.dtype == np.uint8:
                image = Image.fromarray(pixels)
            else:
                raise UserError(
                    f"The augmentation {transform!r} must return an RGB image or a uint8 array of "
                    f"shape {list(shape)}, not {pixels.dtype} {list(pixels.shape)}."
                )
        return image
