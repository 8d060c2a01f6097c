"""ImageNet-R: 100 base classes, then 10 sessions of 10-way 5-shot, on a frozen pretrained ViT.

    python launch/run.py --config=configs/imagenet_r.py

The data is `imagenet-r/train/WNID/` and `imagenet-r/test/WNID/`, the copy that the code of ASP and
of SEC-Prompt reads. As there, the classes come in the order of their ids. Other papers shuffle
them, which moves a figure by several points. There are no official shots, so they are drawn.

It has met only generated stand-ins. third_party/published.csv has the papers' figures.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe, cosine, with_published_recipe
from fscil_jax.core.resources import THIRD_PARTY

BENCHMARK = {
    "data": {"name": "imagenet_r"},
    "protocol": {"base_classes": 100, "sessions": 10, "way": 10, "shot": 5},
    "view": {"size": 224},
    "names": {"readable": str(THIRD_PARTY / "imagenet_r_names.csv")},
}

METHODS = {
    # --config=imagenet_r:method=asp, and so on: their authors' recipes.
    "asp": {
        "train": cosine(20, learning_rate=0.01, batch_size=24, weight_decay=5e-3, nesterov=False),
        "view": {"augment": "crop_flip"},
    },
    "sec_prompt": {
        "train": cosine(30, learning_rate=0.01, batch_size=64, weight_decay=5e-3, nesterov=False),
        "view": {"augment": "crop_flip"},
        "sec_prompt": {"session_epochs": 0},
    },
    # Its release has no recipe for this data, so this is CIFAR-100's, with crops.
    "casp": {
        "train": cosine(30, algorithm="adam", learning_rate=0.01, batch_size=64, weight_decay=0.0),
        "view": {"augment": "crop_flip"},
    },
}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="vit_base", method="prototype")
    return with_published_recipe(recipe.config(BENCHMARK), METHODS)
