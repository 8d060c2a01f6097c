"""CUB-200-2011 in six tasks, with every training image of each class. Needs an accelerator.

    python launch/run.py --config=configs/cub_many.py[:method=sdc]

The paper does not give its split. Ours takes the classes in their own order, 34, 34, 33, 33, 33
and 33 at a time. We have not trained it.
Published, first and last task:

    fsc (default)   85.09 -> 64.79
    sdc             85.09 -> 63.72
"""

from ml_collections import ConfigDict

from fscil_jax.config import MANY_SHOTS, PRETRAINED_EMBEDDINGS, Recipe, stepped

RESNET18 = {"backbone": {"weights": "microsoft/resnet-18", "rate_factor": 0.1}}


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet18", method="fsc")
    return recipe.config(
        {
            "data": {"name": "cub200"},
            "protocol": {"base_classes": 34, "ways": (34, 33, 33, 33, 33)},
            "view": {
                "size": 224,
                "fit": "crop",
                "interpolation": "bilinear",
                "augment": "crop_flip",
            },
            # As in SDC, the embeddings start from the ImageNet weights themselves.
            "train": {"epochs": 0}
            if recipe.method in PRETRAINED_EMBEDDINGS
            else stepped(80, 15, 40, 60),
        },
        PRETRAINED_EMBEDDINGS,
        MANY_SHOTS,
        row=RESNET18 if recipe.backbone == "resnet18" else None,
    )
