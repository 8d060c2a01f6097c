"""Removing classes, adding shots, and the commands that do so."""

import errno
import json
import shutil
from functools import cache
from unittest import mock

import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError
from tests.support import picture, run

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
    assert learner.embed([]).shape == (0, 32)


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
    assert fscil("embed", more, image, "--out", tmp_path / "x.npy").out.strip() == str(image)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), fscil_jax.load(more).embed(image))


def renamed(finished, folder, names):
    manifest = shutil.copytree(finished, folder) / "run.json"
    for old, new in names.items():
        manifest.write_text(manifest.read_text().replace(f'"{old}"', f'"{new}"'))
    return folder


def test_a_class_is_found_without_the_folder_that_wrapped_it(fscil, finished, photos, tmp_path):
    old = renamed(finished, tmp_path / "old", {"class 0": "Objects/accordion"})
    more = shutil.copytree(photos / "train/class 0", tmp_path / "accordion")
    adding = "add", old, more, "--out", tmp_path / "new"
    assert "'Objects/accordion' is already known" in fscil(*adding, status=1).err
    fscil(*adding, "--extend")
    assert fscil_jax.load(tmp_path / "new").class_names == fscil_jax.load(old).class_names
    base = json.loads((tmp_path / "new/run.json").read_text())["sessions"][0]
    assert base["counts"] == [16, 8, 8, 8]


def test_a_short_name_of_two_classes_is_refused(finished, tmp_path):
    old = renamed(finished, tmp_path / "old", {"class 0": "Greek/a", "class 1": "Latin/a"})
    with pytest.raises(UserError, match="could be 'Greek/a' or 'Latin/a'"):
        fscil_jax.load(old).add_shots({"a": IMAGES})


@pytest.mark.parametrize(("command", "name"), [("embed", "x.npy"), ("explain", "x.png")])
def test_a_failed_write_leaves_nothing(fscil, finished, photos, tmp_path, command, name):
    arguments = command, finished, photos / "test/class 0/0.png", "--out", tmp_path / name
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert "No space left" in fscil(*arguments, status=1).err
    assert not list(tmp_path.iterdir())
    fscil(*arguments)
    assert [file.name for file in tmp_path.iterdir()] == [name]
