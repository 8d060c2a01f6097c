"""Settings under which a method once gave a wrong result without saying so."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from fscil_jax.backbones import Features
from fscil_jax.data.dataset import Examples
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods.comp.sessions import Comp
from fscil_jax.methods.lifelong.fsc import Fsc
from fscil_jax.scores.transforms import power_transform
from tests.methods.arrays import classes, unit


@pytest.mark.parametrize(("power", "faint_slope"), [(0.2, 0), (0.5, 0.5 * 1e-6**-0.5)])
def test_faint_entries_pass_no_gradient_under_a_small_power(power, faint_slope):
    x = np.float32([-1, 1e-6, 0.5])
    values, slopes = jax.jvp(lambda x: power_transform(x, power), [x], [np.ones_like(x)])
    np.testing.assert_allclose(values, [-1, 1e-6**power, 0.5**power], rtol=1e-4)
    np.testing.assert_allclose(slopes, [1, faint_slope, power * 0.5 ** (power - 1)], rtol=1e-4)


def test_fscs_pca_keeps_half_of_what_a_narrow_backbone_spans():
    rng = np.random.default_rng(0)
    embeddings = unit(rng.normal(size=(40, 6)) @ rng.normal(size=(6, 32)))
    examples = Examples.of(None, np.repeat([0, 1], 20), [""] * 40)
    session = SimpleNamespace(index=0, examples=examples, feature_shape=(4, 6), layers=())
    axes = Fsc(dimensions=32).enrolled(embeddings, {"method": {"projection": {}}}, session)["axes"]
    assert np.linalg.matrix_rank(embeddings @ axes) == 3


def test_without_its_two_losses_comps_base_rows_are_class_means_like_the_novel_ones():
    patches = classes(3, 5)

    def features(params):
        for label, own in enumerate(patches):
            yield Features(own, own.mean(axis=1)), np.full(5, label)

    session = SimpleNamespace(
        index=0,
        features=features,
        feature_shape=(4, 6),
        training=Training(settle=False),
        examples=range(15),
        layers=("stem",),
    )
    method = Comp(composition_weight=0, reuse_weight=0)
    table = method.finish({"method": {"weights": np.ones((3, 6))}}, session)
    assert method.headline == "pooled"
    np.testing.assert_allclose(table["weights"], patches.mean(axis=(1, 2)), atol=1e-5)
