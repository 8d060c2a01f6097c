"""One step of a stage, on a tiny ResNet and eight images."""

from functools import cache

import jax.numpy as jnp
import numpy as np

from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.dataset import Decoded, Examples
from fscil_jax.learner import learning
from fscil_jax.learner.model import Model
from fscil_jax.plugins import Stage, Training
from tests.support import TINY, picture

RESNET = {"family": "resnet", "widths": [4, 8], "blocks": 1, "small_images": True}
PIXELS = np.stack([picture(index % 4, index) for index in range(8)])
EXAMPLES = Examples.of(Decoded(PIXELS, 16), np.arange(8) % 4, [""] * 8)
IMAGES = (PIXELS / np.float32(255) - 0.5) / 0.5
PLAIN = Training(
    epochs=1, batch_size=8, learning_rate=0.1, momentum=0, weight_decay=0, schedule="milestones"
)


def model_of(**fields):
    view = {"view.augment": "none", "view.normalisation": "half", "train.settle": False}
    return Model(Settings.of(read_config(TINY, view | fields)).settled(), RESNET)


@cache
def start_params():
    return model_of().random_params() | {
        "method": {"w": np.array([3.0, 4.0], np.float32), "kept": np.zeros((8, 8), np.float32)}
    }


def half_square(params, batch):
    return 0.5 * jnp.square(params["method"]["w"]).sum(), {}


def trainer_of(params, model=None, **fields):
    usual = {
        "loss": half_square,
        "trainable": ("method/w",),
        "examples": EXAMPLES,
        "training": PLAIN,
    }
    return learning.make_trainer(model or model_of(), params, Stage(**usual | fields))


def trained(params, model=None, **fields):
    return trainer_of(params, model, **fields).run(params)
