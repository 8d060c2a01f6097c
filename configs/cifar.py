"""CIFAR-100: 60 base classes, then 8 sessions of 5-way 5-shot. Needs an accelerator.

    python launch/run.py --config=configs/cifar.py

The comment on a row gives its keys, and the name under which results/*.csv has its accuracy and
its cost. A row without a name has not been trained. third_party/published.csv has the papers'
figures. `fsc` and its baselines take the row of ResNet-18, which is their paper's backbone.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe, cosine, stepped, with_published_recipe

BENCHMARK = {
    "data": {"name": "cifar100"},
    "protocol": {"base_classes": 60, "sessions": 8, "way": 5, "shot": 5},
    "view": {"size": 32, "augment": "shift_flip"},
}

_WIDE = {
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
    "comp_plus": {"second_weight": 1.0},
}
BACKBONES = {
    # --config=cifar is cifar-resnet12-comp.
    "resnet12": _WIDE,
    # --config=cifar:backbone=resnet18. Comp-FSCIL's release has no such row, so it has ResNet-12's.
    "resnet18": _WIDE,
    # --config=cifar:backbone=resnet20 is cifar-resnet20-comp. `comp`'s defaults are this row's.
    "resnet20": {"train": stepped(150, 60, 70, 100), "comp_plus": {"second_weight": 1.0}},
}

METHODS = {
    # --config=cifar:backbone=resnet20,method=comp_plus is cifar-resnet20-comp_plus.
    # It has not been trained with any other backbone.
    "comp_plus": {
        "train": {"epochs": 200, "schedule": "cosine", "warmup_steps": 100},
        "comp_plus": {"half_turn": True, "second_weight": 1.0},
    },
    "comp_plus on resnet20": {"comp_plus": {"shrinkage": 0.3, "calibration": 0.3}},
    # Their authors' recipes. --config=cifar:backbone=resnet20,method=cec is cifar-resnet20-cec,
    # and likewise for `warp` and `fact`.
    "cec": {"train": stepped(100, 60, 70)},
    "fact": {
        "train": cosine(600, batch_size=256),
        "view": {"transforms": ("autoaugment", "cutout")},
    },
    "savc": {"train": cosine(600)},
    "alice": {"train": stepped(100, 60, 70, learning_rate=0.01)},
    "softnet": {"train": stepped(240, 120, 120, nesterov=False, batch_size=256)},
    "warp": {"train": stepped(210, 120, 150, 180)},
    # --config=cifar:method=aper, and so on: likewise, on a frozen ViT.
    "aper": {
        "train": cosine(20, learning_rate=0.01, batch_size=48, nesterov=False),
        "view": {"augment": "crop_flip"},
        "aper": {"ssf_noise": 0.02},
    },
    "asp": {
        "train": cosine(20, learning_rate=0.01, batch_size=48, nesterov=False),
        "view": {"augment": "crop_flip"},
    },
    "casp": {
        "train": cosine(30, algorithm="adam", learning_rate=0.01, batch_size=64, weight_decay=0.0),
        "view": {"augment": "shift_flip"},
    },
    "casp on vit_base": {"view": {"fit": "stretch", "resize": None, "normalisation": "cifar"}},
    "sec_prompt": {
        "train": cosine(30, learning_rate=0.01, batch_size=32, weight_decay=5e-3, nesterov=False),
        "view": {"augment": "crop_flip"},
    },
}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet12", fsc_backbone="resnet18")
    config = recipe.config(BENCHMARK, row=BACKBONES.get(recipe.backbone))
    return with_published_recipe(config, METHODS)
