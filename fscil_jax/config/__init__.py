"""Defaults, presets and validation. A config file builds on these."""

from fscil_jax.config.presets import MANY_SHOTS, PRETRAINED_EMBEDDINGS, Recipe, defaults, stepped
from fscil_jax.config.reading import read_config

__all__ = ["MANY_SHOTS", "PRETRAINED_EMBEDDINGS", "Recipe", "defaults", "read_config", "stepped"]
