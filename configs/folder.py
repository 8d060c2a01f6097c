"""Your own images: class folders, or a CSV of paths and labels. docs/own-images.md is the guide.

    python launch/run.py --config=configs/folder.py --config.data.path=photos

The protocol is chosen from the data, and printed. The backbone is pretrained and frozen, so each
image passes through it once and a laptop will do.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe


def get_config(keys: str = "") -> ConfigDict:
    # Our best head is that of `comp_plus`. A head that is named goes on `comp`, as in every config.
    method = "comp" if Recipe.parse(keys, backbone="siglip_base").head else "comp_plus"
    recipe = Recipe.parse(keys, backbone="siglip_base", method=method)
    # These serve the backbones that train from scratch; a pretrained one brings its own.
    return recipe.config(
        {
            "view": {"size": 84},
            "train": dict.fromkeys(
                ("epochs", "batch_size", "warmup_steps", "learning_rate"), "auto"
            ),
            "calibration": {"held_out": 0.15},
        },
        {"train": {"zero_residuals": recipe.backbone in ("resnet18", "resnet20")}},
    )
