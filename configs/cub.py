"""CUB-200-2011: 100 base classes, then 10 sessions of 10-way 5-shot. Needs an accelerator.

    python launch/run.py --config=configs/cub.py[:backbone=swin_tiny]

Both backbones start from ImageNet weights and are fine-tuned at a tenth of the rate.
Published for Comp-FSCIL, first and last session (the paper picks its epoch on the test set):

    resnet18 (default)   80.94 -> 61.17
    swin_tiny            87.67 -> 72.80

Published for `:method=fsc` and its baselines, with resnet18:

    fsc        72.29 -> 53.16 (53.76 by PCA)      icarl   68.68 -> 21.16      lucir   68.68 -> 19.87
    sdc        72.29 -> 42.58                     eeil    68.68 -> 22.11      topic   68.68 -> 26.28
"""

from typing import Any

from ml_collections import ConfigDict

from fscil_jax.config import PRETRAINED_EMBEDDINGS, Recipe, stepped
from fscil_jax.config.published import with_published_recipe


def _fine_tuned(weights: str) -> dict[str, Any]:
    return {
        "backbone": {"weights": weights, "rate_factor": 0.1},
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


ROWS = {
    "resnet18": _fine_tuned("microsoft/resnet-18"),
    # The release has no such row: these are ResNet-18's settings, untuned.
    "swin_tiny": _fine_tuned("microsoft/swin-tiny-patch4-window7-224"),
}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet18")
    config = recipe.config(
        {
            "data": {"name": "cub200"},
            "protocol": {"base_classes": 100, "sessions": 10, "way": 10, "shot": 5},
            "view": {
                "size": 224,
                "fit": "crop",
                "interpolation": "bilinear",
                "augment": "crop_flip",
            },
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
        },
        PRETRAINED_EMBEDDINGS,
        row=ROWS.get(recipe.backbone),
        paper_weight=0.01,
    )
    return with_published_recipe(config)
