"""CIFAR-100 with ResNet-20 in 20 epochs instead of 150: the benchmark at a laptop's budget.

    python launch/run.py --config=configs/cifar_cpu.py[:method=prototype]

results/*.csv has its accuracy and its cost on two CPU cores, under the name cifar_cpu.
"""

from ml_collections import ConfigDict

from fscil_jax.config import Recipe


def get_config(keys: str = "") -> ConfigDict:
    recipe = Recipe.parse(keys, backbone="resnet20")
    epochs = 38 if recipe.method == "comp_plus" else 20  # Cheaper steps: under 1.5 times as long.
    return recipe.config(
        {
            "data": {"name": "cifar100"},
            "protocol": {"base_classes": 60, "sessions": 8, "way": 5, "shot": 5},
            "view": {"size": 32, "augment": "shift_flip"},
            "train": {"epochs": epochs, "schedule": "cosine", "warmup_steps": 100},
        }
    )
