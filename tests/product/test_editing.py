"""Removing classes, adding shots, and probabilities."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from scipy.special import softmax

import fscil_jax
from fscil_jax import UserError, analysis
from fscil_jax.estimators import calibration
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.plugins import register
from tests.support import picture, run, save

IMAGES = [picture(label, 700) for label in range(8)]


@pytest.fixture(scope="module")
def learner_of(photos, finished, tmp_path_factory):
    @cache
    def made(head):
        folder, fields = tmp_path_factory.mktemp(head), {"ranpac__width": 50, "comp_plus__axes": 4}
        run(photos, folder, f"head={head}", init_from=str(finished), **fields)
        return fscil_jax.load(folder)

    return lambda head: fscil_jax.load(finished) if head == "comp" else made(head)


def shots(label, indices):
    return [picture(label, index) for index in indices]


@pytest.mark.parametrize("head", ["comp", "comp_plus", "prototype", "teen", "fecam", "ranpac"])
def test_removing_classes_changes_no_other_score(learner_of, head):
    learner = learner_of(head)
    fewer = learner.remove_classes(["class 1", "class 4", "class 5"])  # Session 1 is now empty.
    assert fewer.class_names == [f"class {c}" for c in (0, 2, 3, 6, 7)]
    np.testing.assert_allclose(
        fewer.scores(IMAGES), learner.scores(IMAGES)[:, [0, 2, 3, 6, 7]], atol=1e-5
    )
    if head != "comp":  # Which would compile its session again.
        again = fewer.add_classes({"class 4": shots(4, range(5))})
        assert again.scores(IMAGES)[:, -1].argmax() == 4


@pytest.mark.parametrize("head", ["prototype", "comp_plus"])
def test_adding_shots_equals_enrolling_them_all_at_once(learner_of, head):
    learner = learner_of(head)
    whole = learner.add_classes({"new": shots(20, range(5))})
    parts = learner.add_classes({"new": shots(20, [0])})
    assert np.abs(parts.scores(IMAGES) - whole.scores(IMAGES)).max() > 1e-3
    parts = parts.add_shots({"new": shots(20, [1, 2])}).add_shots({"new": shots(20, [3, 4])})
    np.testing.assert_allclose(parts.scores(IMAGES), whole.scores(IMAGES), atol=1e-4)


def test_shots_draw_a_class_of_primitives_towards_them(learner_of):
    learner, other = learner_of("comp"), shots(30, range(0, 24, 2))
    before, after = (
        each.scores(other[6:]) for each in (learner, learner.add_shots({"class 6": other[:6]}))
    )
    assert (after[:, 6] > before[:, 6]).all()
    np.testing.assert_array_equal(np.delete(after, 6, 1), np.delete(before, 6, 1))


def test_the_embedding_is_the_mean_patch(learner_of):
    learner = learner_of("prototype")
    np.testing.assert_allclose(
        learner.embed(IMAGES), learner.patches(IMAGES).mean(axis=1), atol=1e-5
    )
    assert learner.embed([]).shape == (0, 32) and learner.probabilities([]).shape == (0, 8)


def test_calibration_finds_a_known_temperature_and_threshold():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20_000, 5))
    labels = (scores / 0.4 + rng.gumbel(size=scores.shape)).argmax(axis=1)
    assert calibration.temperature(scores, labels) == pytest.approx(0.4, rel=0.05)
    errors = [calibration.expected_error(softmax(scores / t, axis=1), labels) for t in (0.4, 0.1)]
    assert errors[0] < 1.5 < 15 < errors[1]
    apart = rng.uniform(0, 0.3, (50, 5)) + 0.7 * np.eye(5)[labels[:50]]
    assert 0.3 < calibration.threshold(apart, labels[:50]) < 0.7
    sure = softmax(apart / calibration.temperature(apart, labels[:50]), axis=1).max(axis=1)
    assert 0.9 < sure.mean() < 0.995  # Fifty right answers prove no more.


def test_test_images_have_no_part_in_the_calibration(photos, finished, learner_of, tmp_path):
    shutil.copytree(photos, data := tmp_path / "data")
    for number, file in enumerate(data.glob("test/*/*")):
        save(picture(40, number), file)
    run(data, tmp_path / "run", "head=prototype", init_from=str(finished))
    found = fscil_jax.load(tmp_path / "run").probabilities(IMAGES)
    np.testing.assert_array_equal(found, learner_of("prototype").probabilities(IMAGES))
    np.testing.assert_allclose(found.sum(axis=1), 1)


# Not few axes with a `between_weight`: four base classes then score little above strangers.
@pytest.mark.parametrize("fields", [{}, {"comp_plus__axes": 4, "comp_plus__between_weight": 0.0}])
def test_none_of_these_is_mostly_for_strangers(photos, finished, tmp_path, fields):
    run(photos, tmp_path, "head=comp_plus", init_from=str(finished), **fields)
    learner = fscil_jax.load(tmp_path)
    learner = learner.calibrate({f"class {c}": shots(c, range(600, 606)) for c in range(8)})
    known = [picture(label, 700 + index) for label in range(4) for index in range(10)]
    strangers = [picture(label, 0) for label in range(50, 90)]
    refused = [learner.predict(some, or_none=True).count(None) for some in (known, strangers)]
    assert refused[0] < 8 < refused[1]


def test_the_study_of_calibration_reports_the_learners_own_answers(finished):
    opened = analysis.Run(finished)
    images, (row, *_) = opened.pictures(opened.sample()), analysis.calibration(opened).rows
    confidence = opened.learner.probabilities(images).max(axis=1).mean()
    refused = opened.learner.predict(images, or_none=True).count(None) / len(images)
    expected = opened.summary["last_accuracy"], 100 * confidence, 100 * refused
    assert (row[1], row[2], row[4]) == pytest.approx(expected, abs=1e-3)


def test_a_run_without_calibration_says_so_and_can_be_given_one(finished, tmp_path, capsys):
    shutil.copytree(finished, tmp_path / "old", ignore=shutil.ignore_patterns("calibration.json"))
    old = fscil_jax.load(tmp_path / "old")
    np.testing.assert_allclose(old.probabilities(IMAGES).sum(axis=1), 1)
    assert "no calibration" in capsys.readouterr().err
    with pytest.raises(UserError, match="no calibration"):
        old.predict(IMAGES, or_none=True)
    old.calibrate(dict(zip(old.class_names, IMAGES, strict=True))).save(tmp_path / "new")
    assert fscil_jax.load(tmp_path / "new").probabilities(IMAGES).max(axis=1).mean() > 0.5


def test_a_head_that_fails_on_few_images_leaves_its_run_uncalibrated(
    photos, finished, tmp_path, registry, capsys
):
    class Hungry(PrototypeHead):
        def enrol(self, params, session):
            assert session.index or len(session.examples) >= 32, "too few"
            return super().enrol(params, session)

    register("hungry", Hungry)
    assert run(photos, tmp_path, "head=hungry", init_from=str(finished))["summary"]
    assert "uncalibrated, as its head failed on 16 images: too few" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("head", "change", "message"),
    [
        ("comp", lambda x: x.remove_classes("class 9"), "class 9"),
        ("comp", lambda x: x.remove_classes(x.class_names[:4]), "one base class must stay"),
        ("comp", lambda x: x.add_shots({"heron": IMAGES}), "heron"),
        (
            "comp",
            lambda x: x.remove_classes(x.class_names[1:4]).add_shots({"class 0": IMAGES}),
            "only base class",
        ),
        ("fecam", lambda x: x.add_shots({"class 1": IMAGES}), "cannot add shots"),
    ],
)
def test_mistakes(learner_of, head, change, message):
    with pytest.raises(UserError, match=message):
        change(learner_of(head))


def test_the_commands(fscil, finished, photos, tmp_path):
    fewer, more, image = tmp_path / "fewer", tmp_path / "more", photos / "test/class 0/0.png"
    fscil("remove", finished, "class 7", "--out", fewer)
    assert "--extend" in fscil("add", fewer, photos / "train/class 0", "--out", more, status=1).err
    extending = fscil("add", fewer, photos / "train/class 0", "--out", more, "--extend")
    assert "Extended" in "".join(extending)
    assert json.loads((more / "run.json").read_text())["sessions"][0]["counts"] == [16, 8, 8, 8]
    (entry,) = json.loads(fscil("predict", more, image, "--json", "--probabilities", "--top=7").out)
    assert sum(guess["probability"] for guess in entry["predictions"]) == pytest.approx(1)
    fitted = "--out", tmp_path / "fitted"
    assert "both training and test" in fscil("calibrate", more, photos, *fitted, status=1).err
    assert "is rough" in fscil("calibrate", more, photos / "test/class 0", *fitted).err
    stranger = save(np.zeros((16, 16, 3), np.uint8), tmp_path / "black.png")
    assert "none of these" in fscil("predict", tmp_path / "fitted", stranger, "--or-none").out
    assert fscil("embed", more, image, "--out", tmp_path / "x.npy").out.strip() == str(image)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), fscil_jax.load(more).embed(image))
