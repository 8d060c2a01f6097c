"""miniImageNet at a laptop's budget: ResNet-20 on the images at 32 px, for 16 epochs.

    python launch/run.py --config=configs/mini_cpu.py[:method=prototype]

The classes, the split and the shots are the official ones. The backbone and the image size are
not, so no published figure applies. results/accuracy.csv has ours, under the name mini_cpu.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe


def get_config(keys: str = "") -> ConfigDict:
    return Recipe.parse(keys, backbone="resnet20").config(
        {
            "data": {"name": "mini_imagenet"},
            "protocol": {"base_classes": 60, "sessions": 8, "way": 5, "shot": 5},
            # Small images stay decoded, and so short a schedule gains nothing from random crops.
            "view": {"size": 32, "augment": "shift_flip"},
            "train": {"epochs": 16, "schedule": "cosine", "warmup_steps": 100},
        }
    )
