"""`comp_plus` and its rivals, as a user runs them."""

import json

import numpy as np
import pytest

import fscil_jax
from fscil_jax import analysis
from fscil_jax.cli import main
from tests.support import FIXTURES, assert_identical, picture, run, save


def assert_it_reloads_and_adds_classes(photos, folder, results):
    learner, files = fscil_jax.load(folder), sorted((photos / "test").glob("*/*.png"))
    right = [name == f.parent.name for name, f in zip(learner.predict(files), files, strict=True)]
    assert 100 * np.mean(right) == pytest.approx(results["summary"]["last_accuracy"])
    assert results["summary"]["first_accuracy"] > 75  # Chance is 25.
    learner.add_classes({"heron": picture(20, 0)}).save(more := folder.with_name("more"))
    assert fscil_jax.load(more).class_names == [*learner.class_names, "heron"]


@pytest.mark.parametrize("head", ["comp_plus", "teen", "fecam", "ranpac"])
@pytest.mark.slow
def test_a_head_on_anothers_base_session(photos, finished, tmp_path, head):
    results = run(photos, tmp_path / "run", f"head={head}", init_from=finished, ranpac__width=100)
    assert_it_reloads_and_adds_classes(photos, tmp_path / "run", results)


def test_comp_plus_on_a_frozen_transformer_uses_its_class_token_and_no_mirror(photos, tmp_path):
    fields = {"backbone__weights": str(FIXTURES / "pretrained/dinov2"), "view__size": 32}
    run(photos, tmp_path, "backbone=dinov2_small,head=comp_plus", comp_plus__axes=4, **fields)
    learner, image = fscil_jax.load(tmp_path), picture(6, 500)
    d = learner.patches([image]).shape[-1]
    assert len(learner.params["head"]["space"]["centre"]) == d + 4 * 5 // 2 + d
    own, turned = learner.scores([image, image[:, ::-1]])
    assert not np.allclose(own, turned, atol=1e-4)


def test_comp_plus_mirrors_only_where_training_flips(photos, finished, tmp_path):
    image, source = picture(6, 500), finished
    for augment, mirrors in (("shift_flip", True), ("shift", False)):
        fields = {"init_from": source, "view__augment": augment, "protocol__sessions": 0}
        run(photos, source := tmp_path / augment, "head=comp_plus", **fields)
        learner = fscil_jax.load(source)
        own, turned = learner.scores([image, image[:, ::-1]])
        assert np.allclose(own, turned, atol=1e-4) == mirrors
        # The base classes are enrolled from the features that it now scores.
        files = sorted((photos / "train").glob("class [0-3]/*.png"))
        origin = learner.params["head"]["space"]["origin"]
        means = (learner.patches(files) ** 0.8).mean(axis=1) - origin
        expected = (means / np.linalg.norm(means, axis=1, keepdims=True)).mean(axis=0)
        np.testing.assert_allclose(
            learner.params["head"]["space"]["centre"][:32], expected, atol=1e-4
        )


@pytest.mark.slow
def test_a_head_that_mirrors_changes_nothing_that_the_method_learns(photos, tmp_path):
    fields = {"comp__start": "data", "train__epochs": 1, "protocol__sessions": 0}
    for head in ("comp", "comp_plus"):
        run(photos, tmp_path / head, f"head={head}", **fields)
    assert_identical(*(fscil_jax.load(folder).params["method"] for folder in tmp_path.iterdir()))


@pytest.mark.slow
def test_comp_plus_explains_itself(photos, finished, tmp_path, capsys):
    run(photos, folder := tmp_path / "run", "head=comp_plus", init_from=finished)
    image = save(picture(6, 500), tmp_path / "a.png")
    assert main(["explain", str(folder), str(image), "--class=class 6", "--json"]) == 0
    why = json.loads(capsys.readouterr().out)
    for parts in (why["heat_map"], why["primitives"], list(why["reused"].values())):
        assert np.sum(parts) == pytest.approx(why["score"], abs=1e-3)
    opened = analysis.Run(folder)
    assert analysis.top_patches(opened)["most important"][-1] == pytest.approx(
        opened.summary["last_accuracy"]
    )
