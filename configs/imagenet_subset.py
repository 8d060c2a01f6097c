"""100 ImageNet classes in eleven tasks: 50, then ten of 5, with every image. Needs an accelerator.

    python launch/run.py --config=configs/imagenet_subset.py[:method=sdc]

The data is `imagenet_subset/train/WNID/` and `imagenet_subset/val/WNID/`. The paper does not name
its classes, so yours are taken in a seeded order. We have not trained it.
Published, first and last task:

    fsc (default)   78.72 -> 53.30
    sdc             78.72 -> 49.66
"""

from ml_collections import ConfigDict

from fscil_jax.config import MANY_SHOTS, PRETRAINED_EMBEDDINGS, Recipe, stepped


def get_config(keys: str = "") -> ConfigDict:
    return Recipe.parse(keys, backbone="resnet18", method="fsc").config(
        {
            "data": {"name": "imagenet_subset"},
            "protocol": {"base_classes": 50, "sessions": 10, "way": 5, "class_seed": 0},
            "view": {
                "size": 224,
                "fit": "crop",
                "interpolation": "bilinear",
                "augment": "crop_flip",
            },
            "train": stepped(90, 30, 60),
        },
        PRETRAINED_EMBEDDINGS,
        {name: {"base_rate": 1e-6, "session_rate": 1e-6} for name in PRETRAINED_EMBEDDINGS},
        MANY_SHOTS,
    )
