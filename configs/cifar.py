"""CIFAR-100: 60 base classes, then 8 sessions of 5-way 5-shot. Needs an accelerator.

    python launch/run.py --config=configs/cifar.py[:backbone=resnet20]

Published for Comp-FSCIL, first and last session (the paper picks its epoch on the test set):

    resnet12 (default)   82.30 -> 59.05
    resnet18             80.93 -> 56.71
    resnet20             76.00 -> 51.61

`:backbone=resnet20,method=comp_plus` has a recipe of its own, which docs/composition.md describes.
With `:method=fsc` or one of its baselines, the default backbone is their paper's ResNet-18.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe, stepped
from fscil_jax.config.published import with_published_recipe

_RESNET12 = {
    "train": stepped(150, 70, 80),
    "comp": {
        "composition_weight": 2.0,
        "reuse_weight": 4.0,
        "power": 0.6,
        "pooled_power": 1.1,
        "sharpness": 64.0,
        "scale": 16.0,
        "session_reuse_weight": 16.0,
        "session_sharpness": 16.0,
    },
}
ROWS = {
    "resnet12": _RESNET12,
    # The release has no such row: these are ResNet-12's settings, with a 3x3 stem and no pooling.
    "resnet18": _RESNET12,
    "resnet20": {"train": stepped(150, 60, 70, 100)},  # `comp`'s defaults are this row's.
}
_COMP_PLUS_RESNET20 = {
    "train": {"epochs": 200, "schedule": "cosine", "warmup_steps": 100},
    "comp_plus": {"half_turn": True, "second_weight": 1.0, "shrinkage": 0.3},
}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet12", fsc_backbone="resnet18")
    config = recipe.config(
        {
            "data": {"name": "cifar100"},
            "protocol": {"base_classes": 60, "sessions": 8, "way": 5, "shot": 5},
            "view": {"size": 32, "augment": "shift_flip"},
        },
        row=ROWS.get(recipe.backbone),
    )
    if (recipe.method, recipe.backbone) == ("comp_plus", "resnet20"):
        config.update(_COMP_PLUS_RESNET20)
    return with_published_recipe(config)
