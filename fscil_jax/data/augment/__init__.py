"""What `view.transforms` can name. They run on the host, on images of the view's size."""

from fscil_jax.data.augment.base import Augmentation, Chain, Transform
from fscil_jax.data.augment.policies import AutoAugment, RandAugment
from fscil_jax.data.augment.simple import ColourJitter, Cutout, Greyscale
from fscil_jax.registry import REGISTRY

__all__ = ["Augmentation", "Chain", "Transform"]

REGISTRY.add_built_in(
    {
        "colour_jitter": ColourJitter,
        "greyscale": Greyscale,
        "cutout": Cutout,
        "autoaugment": AutoAugment,
        "randaugment": RandAugment,
    }
)
