"""A config that runs in seconds, on the images of `support.write_classes`."""

import os

from fscil_jax.backbones.convnets import ConvNet5
from fscil_jax.config import Recipe
from fscil_jax.learner import learning
from fscil_jax.training import devices, trainer

# Tracing and compiling are most of a test, so at 16 px two layers stand in for the five. A run
# stores these fields, and so opens without this file.
ConvNet5.fields_for = lambda size: {"widths": (16, 32), "strides": (2, 2)} if size == 16 else {}


def get_config(keys=""):
    if os.environ.get("TEST_SAVE_EVERY_EPOCH"):
        trainer.SAVE_SECONDS = 0
    if os.environ.get("TEST_UNSYNCHRONISED_BATCH_NORM"):
        clone = learning.make_trainer

        def unsynchronised(*arguments):
            made = clone(*arguments)
            assert made.network.backbone.axis_name == devices.AXIS
            made.network.backbone = made.network.backbone.clone(axis_name=None)
            return made

        learning.make_trainer = unsynchronised
    config = Recipe.parse(keys, backbone="convnet5").config(
        {
            "protocol": {"base_classes": 4, "sessions": 2, "way": 2, "shot": 3},
            "train": {"epochs": 12, "batch_size": 8, "learning_rate": 0.02},
            "comp": {"session_steps": 5, "scale": 16.0, "sharpness": 64.0},
        }
    )
    for name in ("fsc", "sdc"):
        config[name].update(
            dimensions=8, batch_size=8, images_per_class=4, margin=1.2, mining="hard"
        )
        config[name].update(
            base_epochs=1, base_rate=1e-3, session_epochs=3, session_rate=1e-3, session_drift=True
        )
    config.fsc.also_a = 0, 1
    for name in ("finetune", "joint", "icarl", "eeil", "lucir", "topic"):
        config[name].update(session_epochs=2, session_batch_size=8)
        if "memory" in config[name]:
            config[name].memory = 16
    if not config.backbone.weights:
        config.view.size = 16
    return config
