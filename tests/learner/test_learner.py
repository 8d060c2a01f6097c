import copy
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import fscil_jax
from fscil_jax import UserError
from fscil_jax.storage.run_folder import RunFolder
from tests.support import FIXTURES, assert_identical, contents, picture, run, save


@pytest.fixture(scope="module")
def learner(finished):
    return fscil_jax.load(finished)


def test_paths_pil_images_and_arrays_are_alike(learner, photos):
    paths = sorted(photos.glob("test/*/0.png"))
    expected = learner.scores(paths)
    assert expected.shape == (8, 8) and learner.patches(paths).shape == (8, 16, 32)
    arrays = np.stack([Image.open(path) for path in paths])
    for images in (map(str, paths), [Image.open(path) for path in paths], arrays, list(arrays)):
        np.testing.assert_array_equal(learner.scores(images), expected)
    for single in (paths[0], str(paths[0]), Image.open(paths[0]), arrays[0]):
        np.testing.assert_allclose(learner.scores(single), expected[:1], atol=1e-5)
    assert learner.predict([]) == []


def test_scores_are_the_public_function_of_the_public_arrays(learner):
    images = [picture(label, 0) for label in range(3)]
    expected = fscil_jax.composition_score(
        learner.patches(images), learner.params["head"]["primitives"], 0.8
    )
    np.testing.assert_allclose(learner.scores(images), expected, atol=1e-6)


@pytest.mark.parametrize("head", ["comp", "prototype"])
def test_adding_classes_changes_no_old_score(photos, finished, tmp_path, head):
    run(photos, tmp_path / "old", f"head={head}", init_from=str(finished), protocol__sessions=0)
    old, stored = fscil_jax.load(tmp_path / "old"), contents(tmp_path / "old")
    params = copy.deepcopy(old.params)
    shots = {"heron": [picture(6, i) for i in range(7)], "鷺": picture(5, 0)}
    old.add_classes(shots).save(tmp_path / "new")
    new, images = fscil_jax.load(tmp_path / "new"), [picture(6, 50), picture(5, 0), picture(1, 50)]
    assert new.class_names == [*old.class_names, "heron", "鷺"]
    assert new.predict(images[:2]) == ["heron", "鷺"]
    np.testing.assert_allclose(new.scores(images)[:, :4], old.scores(images), rtol=0, atol=1e-6)
    assert_identical(old.params, params)
    assert contents(tmp_path / "old") == stored
    assert len(new.add_classes({"more": picture(7, 0)}).class_names) == 7


@pytest.mark.parametrize(
    ("shots", "message"),
    [
        ({}, "needs names"),
        ({"class 1": picture(0, 0)}, "already known"),
        ({"new": np.zeros((3, 16, 16), np.uint8)}, "channels first"),
        ({"new": []}, "has no images"),
        ({"new": ["missing.png"]}, "Cannot open the image missing.png"),
        ({"new": np.zeros((2, 16, 16, 3))}, "must be uint8"),
    ],
)
def test_bad_shots(learner, shots, message):
    with pytest.raises(UserError, match=message):
        learner.add_classes(shots)


def test_bad_folders(learner, finished, tmp_path):
    with pytest.raises(UserError, match="not empty"):
        learner.save(finished)
    with pytest.raises(UserError, match="Choose from: 0, 1, 2"):
        fscil_jax.load(finished, 3)
    with pytest.raises(UserError, match="not a run folder"):
        fscil_jax.load(tmp_path)
    manifest = shutil.copytree(finished, tmp_path / "future") / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        fscil_jax.load(tmp_path / "future")


def test_an_unfinished_run_opens_only_at_a_session_that_is_named(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("session_02"))
    with pytest.raises(UserError, match=r"is unfinished.*--session=1"):
        fscil_jax.load(tmp_path / "run")
    assert len(fscil_jax.load(tmp_path / "run", 1).class_names) == 6


def test_snapshots_stay_until_every_checkpoint_has_been_read_back(finished, photos, tmp_path):
    folder = tmp_path / "run"
    save_well = RunFolder.save_session

    def save_badly(self, session, params, **options):
        save_well(self, session, params, **options)
        (folder / "snapshots").mkdir(exist_ok=True)
        if session == 1:
            (folder / "checkpoints/session_01/_METADATA").write_text("")

    with (
        mock.patch.object(RunFolder, "save_session", save_badly),
        pytest.raises(UserError, match="session_01"),
    ):
        run(photos, folder, init_from=str(finished))
    assert (folder / "snapshots").exists()
    assert len(json.loads((folder / "results.json").read_text())["sessions"]) == 2


def test_a_run_that_gives_every_image_one_class_says_so(photos, tmp_path, capsys):
    shutil.copytree(photos, data := tmp_path / "data")
    for file in data.glob("test/*/*"):
        save(picture(0, 500), file)
    run(data, tmp_path / "run", protocol__sessions=0, train__epochs=1)
    assert "100 % of the test images get one class" in capsys.readouterr().err


@pytest.mark.slow
def test_format_1_still_opens(tmp_path):
    stored = shutil.copytree(FIXTURES / "format_1", tmp_path / "stored")
    expected = np.load(stored / "scores.npz")
    for name, session in (("run", 0), ("run", 1), ("learner", None)):
        scores = fscil_jax.load(stored / name, session).scores(expected["images"])
        np.testing.assert_allclose(scores, expected[f"{name}_{session}"], atol=1e-5)
    # With its last session gone, the run resumes from its prepared data to the same results.
    results = json.loads((stored / "run/results.json").read_text())
    shutil.rmtree(stored / "run/checkpoints/session_01")
    config = RunFolder(stored / "run").read_manifest().config
    config["data"]["path"] = str(stored / "prepared")
    resumed = fscil_jax.run(config, stored / "run")
    assert resumed["sessions"] == results["sessions"]
    assert resumed["summary"].items() >= results["summary"].items()
