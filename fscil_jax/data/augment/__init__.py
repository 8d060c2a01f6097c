"""What `view.transforms` can name. They run on the host, on images of the view's size."""

from typing import Any

from fscil_jax.core.registry import REGISTRY
from fscil_jax.data.augment.base import Augmentation, Chain, Transform
from fscil_jax.data.augment.policies import AutoAugment, RandAugment
from fscil_jax.data.augment.simple import ColourJitter, Cutout, Greyscale

__all__ = ["Augmentation", "Chain", "Transform", "augmentations"]

REGISTRY.add_built_in(
    {
        "colour_jitter": ColourJitter,
        "greyscale": Greyscale,
        "cutout": Cutout,
        "autoaugment": AutoAugment,
        "randaugment": RandAugment,
    }
)


def augmentations(*names: str, **fields: dict[str, Any]) -> Chain:
    """Give one function that applies these registered augmentations in order.

    Keywords change their fields, as in `augmentations("greyscale", "cutout", cutout={"side":
    0.25})`.
    """
    return Chain(
        tuple(REGISTRY.get("augmentation", name)(**fields.get(name, {})) for name in names)
    )
