"""The authors' recipes of the rival methods that have their own, by benchmark."""

from typing import Any

from ml_collections import ConfigDict

from fscil_jax.config.recipes import stepped

Layer = dict[str, Any]


def _cosine(epochs: int, **train: Any) -> Layer:
    return {"epochs": epochs, "schedule": "cosine", "milestones": ()} | train


_PLAIN_MOMENTUM = {"nesterov": False}
_MINI_VIEW = {"size": 84}
_POLICY: Layer = {"view": {"transforms": ("autoaugment",)}, "autoaugment": {"policy": "imagenet"}}

_RECIPES: dict[str, dict[str, Layer]] = {
    "cifar100": {
        "cec": {"train": stepped(100, 60, 70)},
        "fact": {
            "train": _cosine(600, batch_size=256),
            "view": {"transforms": ("autoaugment", "cutout")},
        },
        "savc": {"train": _cosine(600) | _PLAIN_MOMENTUM},
        "alice": {"train": stepped(100, 60, 70) | {"learning_rate": 0.01}},
        "softnet": {"train": stepped(240, 120, 120) | _PLAIN_MOMENTUM | {"batch_size": 256}},
        "warp": {"train": stepped(210, 120, 150, 180) | _PLAIN_MOMENTUM},
    },
    "mini_imagenet": {
        "cec": {"train": stepped(100, 40, 70), "view": _MINI_VIEW, "cec": {"backbone_rate": 2e-4}},
        "fact": _POLICY
        | {
            "train": _cosine(1000),
            "view": _POLICY["view"] | _MINI_VIEW,
            "fact": {"virtual_weight": 0.01, "virtual_from": 0.15},
        },
        "savc": {
            "train": stepped(120, 40, 70, 100) | _PLAIN_MOMENTUM,
            "view": _MINI_VIEW,
            "savc": {
                "transforms": 12,
                "small_side": 50 / 84,
                "small_areas": (0.05, 0.14),
                "dimensions": 128,
                "momentum": 0.999,
            },
        },
        "alice": {
            "train": stepped(200, 60, 70) | {"learning_rate": 0.01, "batch_size": 64},
            "view": _MINI_VIEW,
        },
        # Only its share of major weights is published for this data. The schedule is CIFAR-100's.
        "softnet": {
            "train": stepped(240, 120, 120) | _PLAIN_MOMENTUM,
            "view": _MINI_VIEW,
            "softnet": {"major": 0.8},
        },
        "warp": {
            "train": stepped(210, 120, 150, 180) | _PLAIN_MOMENTUM,
            "view": _MINI_VIEW,
            "warp": {"blocks": 4},
        },
    },
    "cub200": {
        "cec": {
            "train": stepped(100, 30, 40, 60, 80),
            "cec": {"way": 16, "queries": 10, "backbone_rate": 2e-4},
        },
        "fact": _POLICY
        | {
            "train": stepped(400, *range(50, 301, 50))
            | {"milestone_factor": 0.25, "learning_rate": 0.005, "batch_size": 256},
            "backbone": {"rate_factor": 1.0},
            "fact": {"virtual_classes": 100, "virtual_weight": 0.01, "mixing": 2.0},
        },
        "savc": {
            "train": stepped(120, 60, 80, 100) | _PLAIN_MOMENTUM | {"learning_rate": 0.002},
            "backbone": {"rate_factor": 1.0},
            "savc": {
                "small_side": 96 / 224,
                "small_areas": (0.05, 0.14),
                "dimensions": 128,
                "momentum": 0.999,
            },
        },
        "alice": {
            "train": stepped(100, 60, 70) | {"learning_rate": 0.001, "batch_size": 512},
            "backbone": {"rate_factor": 1.0},
            "alice": {"shuffles": 0},
        },
        "warp": {
            "train": stepped(120, 30, 60, 90) | _PLAIN_MOMENTUM | {"learning_rate": 0.01},
            "backbone": {"rate_factor": 1.0},
            "warp": {"blocks": 4},
        },
    },
}


def _prompting(epochs: int, batch_size: int, weight_decay: float) -> Layer:
    train = _cosine(epochs, learning_rate=0.01, batch_size=batch_size, weight_decay=weight_decay)
    return {"train": train | _PLAIN_MOMENTUM, "view": {"augment": "crop_flip"}}


_APER, _SEC_PROMPT = _prompting(20, 48, 5e-4), _prompting(30, 32, 5e-3)
_ASP: Layer = {"asp": {"initial_scale": 1.0}}
_FROZEN_RECIPES: dict[str, dict[str, Layer]] = {
    "cifar100": {"aper": _APER, "asp": _prompting(20, 48, 5e-4) | _ASP, "sec_prompt": _SEC_PROMPT},
    "cub200": {"aper": _APER, "asp": _prompting(20, 24, 5e-3) | _ASP, "sec_prompt": _SEC_PROMPT},
}
_VIT_BASE = "timm/vit_base_patch16_224.augreg_in21k"
_THEIR_WEIGHTS = dict.fromkeys(("asp", "sec_prompt"), f"{_VIT_BASE}_ft_in1k") | {"aper": _VIT_BASE}
_THEIR_VIEW = {"normalisation": "unit", "fit": "crop", "resize": 256, "interpolation": "bicubic"}


def with_published_recipe(config: ConfigDict) -> ConfigDict:
    """With its method's own schedule and settings on its benchmark, if there are any."""
    recipes = _FROZEN_RECIPES if config.backbone.frozen else _RECIPES
    config.update(recipes.get(config.data.name, {}).get(config.method, {}))
    if config.backbone.name == "vit_base" and config.method in _THEIR_WEIGHTS:
        config.update({"backbone": {"weights": _THEIR_WEIGHTS[config.method]}, "view": _THEIR_VIEW})
    return config
