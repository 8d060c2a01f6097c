"""CUB-200-2011: 100 base classes, then 10 sessions of 10-way 5-shot. Needs an accelerator.

    python launch/run.py --config=configs/cub.py

No row here has been trained. third_party/published.csv has the papers' figures.
"""

from ml_collections import ConfigDict

from fscil_jax.config import PRETRAINED_EMBEDDINGS, Recipe, cosine, stepped, with_published_recipe

BENCHMARK = {
    "data": {"name": "cub200"},
    "protocol": {"base_classes": 100, "sessions": 10, "way": 10, "shot": 5},
    "view": {"size": 224, "fit": "crop", "interpolation": "bilinear", "augment": "crop_flip"},
    # Their authors' values for this data.
    "bimc": {"text_weight": 0.3},
    "teen": {"session_shift": 0.5},
    "fecam": {"session_shift": 0.1},
    "nc_fscil": {"session_rate": 0.05},
    "clom": {
        "width": 8192,
        "second_weight": 0.01,
        "margins": (-0.2, -0.25),
        "second_margins": (0.3, 0.6),
    },
    "closer": {"contrast_weight": 0.01, "closeness_weight": 1.5},
}

_FINE_TUNING = {
    "train": stepped(80, 15, 40, 60),
    "comp": {
        "pooled_head": "cosine",
        "pooled_scale": 16.0,
        "composition_weight": 0.01,
        "reuse_weight": 0.001,
        "power": 0.5,
        "pooled_power": 1.2,
        "sharpness": 4096.0,
        "scale": 16.0,
    },
}
BACKBONES = {
    # --config=cub
    "resnet18": {
        "backbone": {"weights": "microsoft/resnet-18", "rate_factor": 0.1},
        **_FINE_TUNING,
    },
    # --config=cub:backbone=swin_tiny. Comp-FSCIL's release has no such row, so it has ResNet-18's.
    "swin_tiny": {
        "backbone": {"weights": "microsoft/swin-tiny-patch4-window7-224", "rate_factor": 0.1},
        **_FINE_TUNING,
    },
}

METHODS = {
    # --config=cub:method=comp_plus. These values are CIFAR-100's, for as many epochs as `comp` has.
    "comp_plus": {
        "train": {"epochs": 80, "schedule": "cosine", "warmup_steps": 100},
        "comp_plus": {"half_turn": True, "second_weight": 1.0},
    },
    # --config=cub:method=cec, and so on: their authors' recipes.
    "cec": {
        "train": stepped(100, 30, 40, 60, 80),
        "cec": {"way": 16, "queries": 10, "backbone_rate": 2e-4},
    },
    "fact": {
        "train": stepped(
            400, *range(50, 301, 50), milestone_factor=0.25, learning_rate=0.005, batch_size=256
        ),
        "backbone": {"rate_factor": 1.0},
        "view": {"transforms": ("autoaugment",)},
        "autoaugment": {"policy": "imagenet"},
        "fact": {"virtual_classes": 100, "virtual_weight": 0.01, "mixing": 2.0},
    },
    "savc": {
        "train": stepped(120, 60, 80, 100, learning_rate=0.002),
        "backbone": {"rate_factor": 1.0},
        "savc": {
            "small_side": 96 / 224,
            "small_areas": (0.05, 0.14),
            "dimensions": 128,
            "momentum": 0.999,
        },
    },
    "alice": {
        "train": stepped(100, 60, 70, learning_rate=0.001, batch_size=512),
        "backbone": {"rate_factor": 1.0},
        "alice": {"shuffles": 0},
    },
    "warp": {
        "train": stepped(120, 30, 60, 90, learning_rate=0.01),
        "backbone": {"rate_factor": 1.0},
        "warp": {"blocks": 4},
    },
    # --config=cub:method=aper, and so on: likewise, on a frozen ViT.
    "aper": {
        "train": cosine(20, learning_rate=0.01, batch_size=48, nesterov=False),
        "view": {"augment": "crop_flip"},
        "aper": {"ssf_noise": 0.02},
    },
    "asp": {
        "train": cosine(20, learning_rate=0.01, batch_size=24, weight_decay=5e-3, nesterov=False),
        "view": {"augment": "crop_flip"},
    },
    "casp": {
        "train": cosine(30, algorithm="adam", learning_rate=0.01, batch_size=64, weight_decay=0.0),
        "view": {"augment": "crop_flip"},
        "casp": {"mixed_weight": 0.5, "mixed_after": 1},
    },
    "sec_prompt": {
        "train": cosine(30, learning_rate=0.01, batch_size=32, weight_decay=5e-3, nesterov=False),
        "view": {"augment": "crop_flip"},
    },
}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet18")
    row = BACKBONES.get(recipe.backbone)
    config = recipe.config(BENCHMARK, PRETRAINED_EMBEDDINGS, row=row, paper_weight=0.01)
    return with_published_recipe(config, METHODS)
