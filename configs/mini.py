"""miniImageNet: 60 base classes, then 8 sessions of 5-way 5-shot. Needs an accelerator.

    python launch/run.py --config=configs/mini.py

The comment on a row gives its keys, and the name under which results/*.csv has its accuracy and
its cost. A row without a name has not been trained. third_party/published.csv has the papers'
figures. `fsc` and its baselines take the row of ResNet-18, which is their paper's backbone.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe, cosine, stepped, with_published_recipe

BENCHMARK = {
    "data": {"name": "mini_imagenet"},
    "protocol": {"base_classes": 60, "sessions": 8, "way": 5, "shot": 5},
    "view": {"size": 84, "fit": "stretch_crop", "augment": "crop_flip"},
    # Their authors' values for this data.
    "teen": {"session_shift": 0.5},
    "nc_fscil": {"session_rate": 0.025},
    "clom": {"width": 4096},
    "closer": {"closeness_weight": 0.5},
}

BACKBONES = {
    # --config=mini is mini-resnet12-comp.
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
    # --config=mini:backbone=resnet18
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

METHODS = {
    # --config=mini:method=comp_plus has not been trained. These values are CIFAR-100's.
    "comp_plus": {
        "train": {"epochs": 200, "schedule": "cosine", "warmup_steps": 100},
        "comp_plus": {"half_turn": True, "second_weight": 1.0},
    },
    # --config=mini:backbone=resnet18,method=cec, and so on: their authors' recipes.
    "cec": {"train": stepped(100, 40, 70), "view": {"size": 84}, "cec": {"backbone_rate": 2e-4}},
    "fact": {
        "train": cosine(1000),
        "view": {"size": 84, "transforms": ("autoaugment",)},
        "autoaugment": {"policy": "imagenet"},
        "fact": {"virtual_weight": 0.01, "virtual_from": 0.15},
    },
    "savc": {
        "train": stepped(120, 40, 70, 100),
        "view": {"size": 84},
        "savc": {
            "transforms": 12,
            "small_side": 50 / 84,
            "small_areas": (0.05, 0.14),
            "dimensions": 128,
            "momentum": 0.999,
        },
    },
    "alice": {
        "train": stepped(200, 60, 70, learning_rate=0.01, batch_size=64),
        "view": {"size": 84},
    },
    # Only its share of major weights is published for this data. The schedule is CIFAR-100's.
    "softnet": {
        "train": stepped(240, 120, 120, nesterov=False),
        "view": {"size": 84},
        "softnet": {"major": 0.8},
    },
    "warp": {
        "train": stepped(210, 120, 150, 180),
        "view": {"size": 84},
        "warp": {"blocks": 4},
    },
}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet12", fsc_backbone="resnet18")
    config = recipe.config(BENCHMARK, row=BACKBONES.get(recipe.backbone))
    return with_published_recipe(config, METHODS)
