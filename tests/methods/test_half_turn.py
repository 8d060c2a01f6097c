"""`comp_plus.half_turn`: upside-down images as classes, and features from both ways up."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import fscil_jax
from fscil_jax.backbones import Features
from fscil_jax.config import read_config
from fscil_jax.config.idle import without_effect
from fscil_jax.config.settings import Settings
from fscil_jax.interface import Batch
from fscil_jax.methods.comp.plus import CompPlus
from tests.support import picture, run

IMAGES = np.stack([picture(label, 500) for label in range(8)])
TURNED = {"comp_plus__half_turn": True, "comp_plus__axes": 8, "train__epochs": 2}


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
    run(photos, folder := tmp_path_factory.mktemp("turned"), "method=comp_plus", **TURNED)
    return folder


def test_a_turned_image_has_a_class_of_its_own():
    session = SimpleNamespace(new_classes=3, examples=None, training=None)
    images, labels = np.random.default_rng(0).normal(size=(200, 4, 4, 3)), np.arange(200) % 3
    batch = Batch(None, labels, images, key=jax.random.key(0), rows=np.arange(200))
    seen = CompPlus(half_turn=True).stage(session).forward({}, lambda _, images: images, batch)
    turns, classes = np.divmod(np.asarray(seen.labels), 3)
    assert (classes == labels).all() and 70 < turns.sum() < 130
    expected = [np.rot90(image, 2 * turn) for image, turn in zip(images, turns, strict=True)]
    np.testing.assert_allclose(seen.features, expected, atol=1e-6)


def test_turning_an_image_swaps_the_halves_of_each_patch(folder):
    learner = fscil_jax.load(folder)
    upright, turned = np.split(patches := learner.patches(IMAGES), 2, axis=2)
    assert not np.allclose(upright, turned, atol=0.01)
    swapped = np.dstack([turned, upright])[:, ::-1]
    np.testing.assert_allclose(learner.patches(IMAGES[:, ::-1, ::-1]), swapped, atol=1e-4)
    assert learner.patches(IMAGES[:0]).shape[1:] == patches.shape[1:]


def test_contributions_still_sum_to_the_score(folder):
    learner = fscil_jax.load(folder)
    why = learner.explain(IMAGES[-1])
    assert why.contributions.sum() == pytest.approx(learner.scores(IMAGES)[-1].max(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["comp", "prototype"])
def test_other_heads_read_both_ways_up(photos, folder, tmp_path, head):
    run(photos, tmp_path, f"method=comp_plus,head={head}", init_from=str(folder), **TURNED)
    learner = fscil_jax.load(tmp_path)
    widths = {rows.shape[-1] for rows in learner.params["head"].values() if rows.ndim > 1}
    assert widths == {learner.embed(IMAGES).shape[1]}


def test_a_run_that_sees_one_way_up_cannot_take_its_base_session(photos, folder, tmp_path):
    with pytest.raises(fscil_jax.UserError, match=r"its comp_plus\.half_turn is True, not False"):
        run(photos, tmp_path, "method=comp_plus", init_from=str(folder))


def test_the_head_alone_says_that_it_does_not_turn():
    def caveats(keys):
        fields = {"comp_plus.half_turn": True, "comp_plus.power": 0.5, "comp_plus.axes": 8}
        return without_effect(Settings.of(read_config(f"demo:{keys}", fields)), fields)

    assert caveats("head=comp_plus") == ["comp_plus.half_turn has no effect under method=comp."]
    assert caveats("method=comp_plus") == []


def test_turned_classes_start_from_their_own_half_of_the_features():
    patches = np.random.default_rng(0).normal(size=(3, 5, 4, 2 * 6)).astype(np.float32)

    def features(params):
        for label, own in enumerate(patches):
            yield Features(own, own.mean(axis=1)), np.full(5, label)

    training = SimpleNamespace(epochs=1)
    session = SimpleNamespace(index=0, training=training, feature_shape=(4, 6), features=features)
    table = CompPlus(half_turn=True, start="data").begin({"method": {}}, session)
    means = np.concatenate([patches[..., :6], patches[..., 6:]]).mean(axis=1)
    np.testing.assert_allclose(table["primitives"], means, atol=1e-5)
    np.testing.assert_allclose(table["weights"], means.mean(axis=1), atol=1e-5)


@pytest.mark.slow
def test_a_run_with_turned_classes_can_start_from_data(photos, folder, tmp_path):
    run(photos, tmp_path, "method=comp_plus", comp_plus__start="data", **TURNED)
    ours, from_random = (fscil_jax.load(each).scores(IMAGES) for each in (tmp_path, folder))
    assert np.isfinite(ours).all() and not np.allclose(ours, from_random, atol=1e-3)
