"""Defaults, presets and validation. A config file builds on these."""

from fscil_jax.config.reading import read_config
from fscil_jax.config.recipes import Recipe, defaults, stepped
from fscil_jax.methods.lifelong.presets import MANY_SHOTS, PRETRAINED_EMBEDDINGS

__all__ = ["MANY_SHOTS", "PRETRAINED_EMBEDDINGS", "Recipe", "defaults", "read_config", "stepped"]
