import numpy as np
import pytest

import fscil_jax
from fscil_jax import composition_score
from fscil_jax.backbones import Features
from fscil_jax.config import stepped
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods.comp import primitives
from tests.support import run


def test_milestones_follow_the_epochs():
    fields = stepped(150, 70, 80)
    rate = Training(**fields).rate(steps_per_epoch=10)
    assert [rate(step) for step in (699, 700, 799, 800)] == pytest.approx([0.1, 0.01, 0.01, 0.001])
    short = Training(**fields | {"epochs": 15}).rate(steps_per_epoch=10)
    assert [short(step) for step in (69, 70, 80)] == pytest.approx([0.1, 0.01, 0.001])


def test_warm_up_then_cosine():
    rate = Training(epochs=3, warmup_steps=100).rate(steps_per_epoch=100)
    assert [rate(step) for step in (49, 100, 200, 300)] == pytest.approx(
        [0.05, 0.1, 0.05, 0], abs=1e-7
    )


def test_other_numbers_of_primitives_are_the_top_singular_directions():
    patches = np.random.default_rng(0).random((5, 4, 6), np.float32)
    stream = [
        (Features(part, part.mean(1)), np.zeros(len(part), int))
        for part in (patches[:2], patches[2:])
    ]
    (found,) = primitives.from_second_moments(iter(stream), 8, 0.5, np.random.default_rng(0))[
        "primitives"
    ]
    stacked = np.sqrt(patches).reshape(20, 6)
    stacked -= stacked.mean(1, keepdims=True)
    _, values, directions = np.linalg.svd(stacked)
    expected = directions[:5] * values[:5, None] / np.sqrt(5)
    np.testing.assert_allclose(
        found[:5], expected * np.sign(expected @ stacked.mean(0))[:, None], atol=1e-4
    )
    assert 0 < abs(found[5:]).min() < abs(found[5:]).max() < 0.01  # Centring leaves rank 5.
    assert composition_score(stacked[None], found[None])[0, 0] == pytest.approx(1, abs=1e-4)


def test_prototypes_are_class_means(photos, tmp_path):
    run(photos, tmp_path, "method=prototype")
    learner = fscil_jax.load(tmp_path)
    pooled = learner.patches(sorted((photos / "train/class 2").iterdir())).mean(axis=(0, 1))
    np.testing.assert_allclose(learner.params["head"]["prototypes"][2], pooled, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "fields", "headline"),
    [
        ("recipe=paper", {}, "composition"),
        ("", {"comp__reuse_weight": 0, "comp__primitives": 3}, "composition"),
        ("", {"comp__reuse_weight": 0, "comp__composition_weight": 0}, "pooled"),
        ("method=prototype,head=comp", {"train__precision": "bfloat16"}, "composition"),
    ],
)
@pytest.mark.long
def test_recipes_and_ablations_learn(photos, tmp_path, keys, fields, headline):
    summary = run(photos, tmp_path, keys, **fields)["summary"]
    assert summary["headline"] == headline
    assert summary["first_accuracy"] > 75  # Chance is 25.
    if keys == "recipe=paper":
        assert fscil_jax.load(tmp_path).params["head"]["scale"] == 16
