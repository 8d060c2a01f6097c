"""Sets of three handwritten digits: the whole protocol, with nothing to download.

    python launch/run.py --config=configs/demo.py

results/times.csv has its cost on two CPU cores, under the name demo.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="convnet5")
    augment = "shift" if recipe.method == "closer" else "none"  # Its views must differ.
    return recipe.config(
        {
            "data": {"name": "digits"},
            "protocol": {"base_classes": 60, "sessions": 8, "way": 5, "shot": 5},
            "view": {"size": 32, "augment": augment, "normalisation": "half"},
            "train": {"epochs": 8, "batch_size": 64, "warmup_steps": 50},
            "comp": {"primitives": 16, "scale": 16.0, "composition_weight": 2.0, "sharpness": 64.0},
        }
    )
