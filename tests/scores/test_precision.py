"""The scores multiply in TF32 in a bfloat16 step, and at full precision everywhere else."""

import re

import jax
import numpy as np
import pytest

from fscil_jax.scores.composition import cheaper_contraction, composition_score
from fscil_jax.scores.reuse import reuse_among
from fscil_jax.training import devices
from tests.training.steps import PLAIN, start_params, trainer_of


def precisions(traced):
    return set(re.findall(r"precision=(?:\(Precision\.)?(\w+)", str(traced)))


@pytest.mark.parametrize(("contraction", "d"), [("cross", 8), ("gram", 8), ("gram", 160)])
@pytest.mark.parametrize(
    ("around", "expected"), [(None, "HIGHEST"), ("highest", "HIGHEST"), ("default", "HIGH")]
)
def test_every_product_and_its_gradients(contraction, d, around, expected):
    def total(x, z):
        return composition_score(x, reuse_among(z, 4.0), contraction=contraction).sum()

    with jax.default_matmul_precision(around):
        traced = jax.make_jaxpr(jax.grad(total, (0, 1)))(*np.ones((2, 3, 4, d), np.float32))
    assert precisions(traced) == {expected}


@pytest.mark.parametrize(("precision", "in_tf32"), [("bfloat16", True), ("float32", False)])
def test_the_steps_precision_decides(precision, in_tf32):
    def loss(params, batch):
        return composition_score(batch.features.patches, batch.features.patches).sum(), {}

    params, training = start_params(), PLAIN.model_copy(update={"precision": precision})
    trainer = trainer_of(params, loss=loss, trainable=("backbone",), training=training)
    step, state, frozen = trainer.start(params)
    ((inputs, _),) = trainer.groups(range(1))
    traced = jax.make_jaxpr(step)(*devices.replicate((state, frozen)), inputs)
    assert ("HIGH" in precisions(traced)) == in_tf32


@pytest.mark.parametrize(
    ("n", "classes", "d", "in_tf32"),
    [(64, 60, 640, "cross"), (49, 100, 512, "cross"), (64, 60, 64, "gram")],
)
def test_wide_maps_take_the_cross_contraction_in_tf32(n, classes, d, in_tf32):
    shapes = (128, n, d), (classes, n, d)
    assert cheaper_contraction(*shapes) == "gram"
    with jax.default_matmul_precision("default"):
        assert cheaper_contraction(*shapes) == in_tf32
