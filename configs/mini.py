"""miniImageNet: 60 base classes, then 8 sessions of 5-way 5-shot. Needs an accelerator.

    python launch/run.py --config=configs/mini.py[:backbone=resnet18]

Published for Comp-FSCIL, first and last session (the paper picks its epoch on the test set):

    resnet12 (default), 84 px   84.00 -> 60.61
    resnet18, 224 px            82.78 -> 59.00

With `:method=fsc` or one of its baselines, the default backbone is their paper's ResNet-18.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe, stepped
from fscil_jax.config.published import with_published_recipe

ROWS = {
    "resnet12": {
        "train": stepped(200, 150, 170),
        "comp": {
            "composition_weight": 2.0,
            "reuse_weight": 4.0,
            "power": 0.8,
            "pooled_power": 1.1,
            "sharpness": 64.0,
            "scale": 16.0,
        },
    },
    "resnet18": {
        "view": {"size": 224},
        "train": stepped(150, 90, 120),
        "comp": {
            "composition_weight": 4.0,
            "reuse_weight": 4.0,
            "power": 0.7,
            "pooled_power": 1.2,
            "sharpness": 16.0,
            "scale": 16.0,
        },
    },
}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet12", fsc_backbone="resnet18")
    config = recipe.config(
        {
            "data": {"name": "mini_imagenet"},
            "protocol": {"base_classes": 60, "sessions": 8, "way": 5, "shot": 5},
            "view": {"size": 84, "fit": "stretch_crop", "augment": "crop_flip"},
            "teen": {"session_shift": 0.5},
            "nc_fscil": {"session_rate": 0.025},
            "clom": {"width": 4096},
            "closer": {"closeness_weight": 0.5},
        },
        row=ROWS.get(recipe.backbone),
    )
    return with_published_recipe(config)
