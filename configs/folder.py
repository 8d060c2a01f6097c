"""Your own images: class folders, or a CSV of paths and labels. docs/own-images.md is the guide.

    python launch/run.py --config=configs/folder.py --config.data.path=photos

The protocol is chosen from the data, and printed. The backbone is pretrained and frozen, so each
image passes through it once and a laptop will do.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe


def get_config(keys: str = "") -> ConfigDict:
    # These serve the backbones that train from scratch; a pretrained one brings its own.
    return Recipe.parse(keys, backbone="dinov2_small").config(
        {"view": {"size": 84}, "train": {"epochs": 30, "batch_size": 64, "warmup_steps": 50}}
    )
