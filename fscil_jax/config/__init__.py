"""Reading and checking a config. A config file builds on these names."""

from fscil_jax.config.layers import MANY_SHOTS, PRETRAINED_EMBEDDINGS
from fscil_jax.config.published import with_published_recipe
from fscil_jax.config.reading import read_config
from fscil_jax.config.recipes import Recipe, cosine, defaults, stepped

__all__ = [
    "MANY_SHOTS",
    "PRETRAINED_EMBEDDINGS",
    "Recipe",
    "cosine",
    "defaults",
    "read_config",
    "stepped",
    "with_published_recipe",
]
