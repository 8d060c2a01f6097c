"""Probabilities rest on images that nothing has learnt from, or are refused."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import fscil_jax
from fscil_jax import UserError, analysis
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.held_out import HeldOut
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.learner import calibrating, learning
from fscil_jax.plugins import register
from fscil_jax.scores.estimators import calibration
from tests.support import FIXTURES, picture, run, save, write_classes

IMAGES = [picture(label, 700) for label in range(8)]
UNSEEN = {f"class {c}": [picture(c, index) for index in range(600, 608)] for c in range(8)}
RELEASED = {"temperature": 0.01, "threshold": 0.5, "images": 480}
HOLDING_OUT = {"calibration__held_out": 0.5, "train__epochs": 3}
FROZEN = {
    "backbone__weights": str(FIXTURES / "pretrained/resnet"),
    "backbone__frozen": True,
    "train__epochs": 0,
}


@pytest.fixture(scope="module")
def plenty(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("plenty"), splits=(("train", 26), ("test", 3)))


@pytest.fixture(scope="module")
def calibrated(finished):
    return fscil_jax.load(finished).calibrate(UNSEEN)


def watched(data, folder, keys, **fields):
    """The ids that each part of a run was given: `trained`, `enrolled` by session, and `scored`."""
    with (
        mock.patch.object(learning, "learn", autospec=True, side_effect=learning.learn) as learn,
        mock.patch.object(learning, "enrol", autospec=True, side_effect=learning.enrol) as enrol,
        mock.patch.object(calibrating, "fit", side_effect=calibrating.fit) as fit,
    ):
        run(data, folder, keys, **fields)
    trained, enrolled = (
        [set(call.args[2].examples.ids) for call in spy.call_args_list] for spy in (learn, enrol)
    )
    return trained, enrolled, fit.call_args.args[2]


@pytest.fixture(scope="module")
def holding_out(plenty, tmp_path_factory):
    folder = tmp_path_factory.mktemp("holding_out")
    return folder, *watched(plenty, folder, "head=prototype", **HOLDING_OUT)


def test_calibration_finds_a_known_temperature_and_threshold():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20_000, 5))
    labels = (scores / 0.4 + rng.gumbel(size=scores.shape)).argmax(axis=1)
    assert calibration.temperature(scores, labels) == pytest.approx(0.4, rel=0.05)
    errors = [calibration.expected_error(softmax(scores / t, axis=1), labels) for t in (0.4, 0.1)]
    assert errors[0] < 1.5 < 15 < errors[1]
    apart = rng.uniform(0, 0.3, (50, 5)) + 0.7 * np.eye(5)[labels[:50]]
    assert 0.3 < calibration.threshold(apart, np.where(apart < 0.7, apart, -np.inf)) < 0.7
    sure = softmax(apart / calibration.temperature(apart, labels[:50]), axis=1).max(axis=1)
    assert 0.9 < sure.mean() < 0.995  # Fifty right answers prove no more.


@pytest.mark.parametrize(("per_class", "held"), [(80, 0), (100, 15), (5000, 125)])
def test_images_are_held_out_with_their_copies_and_only_if_enough(per_class, held):
    digests = np.random.default_rng(0).integers(2**63, size=4 * per_class).astype(np.uint64)
    labels = np.tile(np.arange(len(digests)) % 4, 2)
    twice = Examples.of(Listed([]), labels, [""] * len(labels))
    originals, copies = np.split(HeldOut(held_out=0.15).among(twice, np.tile(digests, 2)), 2)
    np.testing.assert_array_equal(originals, copies)
    assert originals.reshape(-1, 4).sum(axis=0).tolist() == [held] * 4


def test_held_out_images_are_enrolled_but_calibrate_a_head_without_them(holding_out):
    folder, trained, enrolled, scored = holding_out
    assert [len(ids) for ids in trained] == [52, 6, 6]
    assert np.bincount(scored.labels).tolist() == [13] * 8
    assert set(scored.ids).isdisjoint(set().union(*trained, *enrolled[-3:]))
    learner = fscil_jax.load(folder)
    for label, row in enumerate(learner.params["head"]["prototypes"][:4]):
        mean = learner.embed([picture(label, index) for index in range(26)]).mean(axis=0)
        np.testing.assert_allclose(
            row / np.linalg.norm(row), mean / np.linalg.norm(mean), atol=1e-4
        )


def test_test_images_have_no_part_in_the_calibration(plenty, holding_out, tmp_path):
    shutil.copytree(plenty, data := tmp_path / "data")
    for number, file in enumerate(data.glob("test/*/*")):
        save(picture(40, number), file)
    run(data, tmp_path / "run", "head=prototype", **HOLDING_OUT)
    found = fscil_jax.load(tmp_path / "run").probabilities(IMAGES)
    np.testing.assert_array_equal(found, fscil_jax.load(holding_out[0]).probabilities(IMAGES))
    np.testing.assert_allclose(found.sum(axis=1), 1)


def test_a_run_from_another_calibrates_on_what_that_one_held_out(plenty, holding_out, tmp_path):
    donor, *_, expected = holding_out
    *_, scored = watched(plenty, tmp_path, "head=prototype", init_from=str(donor), **HOLDING_OUT)
    assert scored.ids.tolist() == expected.ids.tolist()


@pytest.mark.long
def test_novel_classes_stand_in_where_every_base_image_was_trained_on(tmp_path):
    data = write_classes(tmp_path / "data", classes=14, splits=(("train", 43), ("test", 1)))
    fields = {"protocol__way": 5, "train__epochs": 1}
    trained, enrolled, scored = watched(data, tmp_path / "run", "head=prototype", **fields)
    assert len(trained[0]) == 4 * 43
    assert np.bincount(scored.labels).tolist() == [0] * 4 + [20] * 10
    assert [len(ids) for ids in enrolled[-2:]] == [100, 100]
    assert set(scored.ids).isdisjoint(set().union(*trained, *enrolled))
    assert fscil_jax.load(tmp_path / "run").probabilities(IMAGES).shape == (8, 14)
    with pytest.raises(UserError, match="fitted for other classes"):
        fscil_jax.load(tmp_path / "run", 0).probabilities(IMAGES)


@pytest.mark.slow
def test_a_frozen_backbone_is_calibrated_for_any_classes(plenty, tmp_path):
    _, enrolled, scored = watched(plenty, tmp_path, "method=prototype", **FROZEN)
    assert np.bincount(scored.labels).tolist() == [13] * 8
    assert set(scored.ids).isdisjoint(set().union(*enrolled[-3:]))
    assert fscil_jax.load(tmp_path, 0).probabilities([]).shape == (0, 4)
    (tmp_path / "calibration.json").write_text(json.dumps(RELEASED))
    assert fscil_jax.load(tmp_path).temperature == RELEASED["temperature"]


def test_the_study_of_calibration_reports_the_learners_own_answers(holding_out):
    opened = analysis.Run(holding_out[0])
    images, (row, *_) = opened.pictures(opened.sample()), analysis.calibration(opened).rows
    confidence = opened.learner.probabilities(images).max(axis=1).mean()
    refused = opened.learner.predict(images, or_none=True).count(None) / len(images)
    expected = opened.summary["last_accuracy"], 100 * confidence, 100 * refused
    assert (row[1], row[2], row[4]) == pytest.approx(expected, abs=1e-3)


def test_a_head_that_fails_in_calibration_costs_no_run(
    plenty, holding_out, tmp_path, registry, capsys
):
    class Hungry(PrototypeHead):
        def enrol(self, params, session):
            assert session.index or len(session.examples) > 100, "too few"
            return super().enrol(params, session)

    register("hungry", Hungry)
    run(plenty, tmp_path, "head=hungry", init_from=str(holding_out[0]), **HOLDING_OUT)
    assert "only after fscil calibrate: too few" in capsys.readouterr().err


@pytest.mark.parametrize("stored", [None, RELEASED])
def test_a_trained_run_without_a_sound_calibration_refuses(finished, tmp_path, stored):
    shutil.copytree(finished, tmp_path / "run")
    if stored:
        (tmp_path / "run/calibration.json").write_text(json.dumps(stored))
    learner = fscil_jax.load(tmp_path / "run")
    for use in (learner.probabilities, lambda images: learner.predict(images, or_none=True)):
        with pytest.raises(UserError, match=r"no calibration.*fscil calibrate"):
            use(IMAGES)
    np.testing.assert_array_equal(learner.scores(IMAGES), fscil_jax.load(finished).scores(IMAGES))
    learner.save(tmp_path / "saved")
    assert not (tmp_path / "saved/calibration.json").exists()


def test_calibrate_knows_a_learnt_image_in_any_form(finished, photos, tmp_path):
    added = picture(2, 900)
    fscil_jax.load(finished).add_shots({"class 2": added}).save(tmp_path / "saved")
    learner, trained = fscil_jax.load(tmp_path / "saved"), photos / "train/class 1/3.png"
    shot = photos / json.loads((finished / "run.json").read_text())["sessions"][1]["shots"][0]
    copy = save(picture(1, 3), tmp_path / "renamed.bmp")
    for image in (trained, str(trained), Image.open(trained), picture(1, 3), copy, shot, added):
        with pytest.raises(UserError, match="1 of these 65 images"):
            learner.calibrate(UNSEEN | {"class 1": [*UNSEEN["class 1"], image]})


def test_a_folder_with_no_record_is_compared_with_its_data(finished, calibrated, tmp_path):
    shutil.copytree(finished, old := tmp_path / "old", ignore=shutil.ignore_patterns("seen.npz"))
    with pytest.raises(UserError, match="1 of these 57 images"):
        fscil_jax.load(old).calibrate(UNSEEN | {"class 1": picture(1, 3)})
    assert fscil_jax.load(old).calibrate(UNSEEN).temperature == calibrated.temperature
    manifest = json.loads((old / "run.json").read_text())
    manifest["config"]["data"]["path"] = str(tmp_path / "gone")
    (old / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="Put the data there"):
        fscil_jax.load(old).calibrate(UNSEEN)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({name: [images[0]] * 10 for name, images in UNSEEN.items()}, "50 different images, not 8"),
        ({"class 0": [picture(0, 600 + i) for i in range(50)]}, "no images of 7 of the 8 classes"),
    ],
)
def test_a_rough_calibration_is_refused(finished, given, message):
    with pytest.raises(UserError, match=message):
        fscil_jax.load(finished).calibrate(given)


def test_a_calibration_outlasts_only_a_small_change_of_classes(calibrated):
    assert calibrated.remove_classes("class 7").temperature == calibrated.temperature
    with pytest.raises(UserError, match="fitted for other classes"):
        calibrated.remove_classes(["class 5", "class 6", "class 7"]).probabilities(IMAGES)


# Not few axes with a `between_weight`: four base classes then score little above strangers.
@pytest.mark.parametrize("fields", [{}, {"comp_plus__axes": 4, "comp_plus__between_weight": 0.0}])
def test_none_of_these_is_mostly_for_strangers(photos, finished, tmp_path, fields):
    run(photos, tmp_path, "head=comp_plus", init_from=str(finished), **fields)
    learner = fscil_jax.load(tmp_path).calibrate(UNSEEN)
    known = [picture(label, 700 + index) for label in range(4) for index in range(10)]
    strangers = [picture(label, 0) for label in range(50, 90)]
    refused = [learner.predict(some, or_none=True).count(None) for some in (known, strangers)]
    assert refused[0] < 8 < refused[1]


def test_the_commands(fscil, finished, photos, calibrated, tmp_path):
    for name, images in UNSEEN.items():
        for number, image in enumerate(images):
            save(image, tmp_path / "unseen" / name / f"{number}.png")
    image, fitted = photos / "test/class 0/0.png", tmp_path / "fitted"
    assert "fscil calibrate" in fscil("predict", finished, image, "--probabilities", status=1).err
    refusals = {photos: "both training and test", photos / "train": "44 of these 64 images"}
    for images, message in refusals.items():
        assert message in fscil("calibrate", finished, images, "--out", fitted, status=1).err
    fscil("calibrate", finished, tmp_path / "unseen", "--out", fitted)
    (entry,) = json.loads(fscil("predict", fitted, image, "--json", "--probabilities").out)
    best = calibrated.probabilities(image).max()
    assert entry["predictions"][0]["probability"] == pytest.approx(best, abs=1e-4)
    stranger = save(np.zeros((16, 16, 3), np.uint8), tmp_path / "black.png")
    assert "none of these" in fscil("predict", fitted, stranger, "--or-none").out
