import json
import shutil

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import fscil_jax
from fscil_jax import UserError
from fscil_jax.storage.run_folder import RunFolder
from tests.support import assert_identical, assert_same_checkpoints, contents, picture, run, save


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def test_results(finished):
    results = results_in(finished)
    assert results["format"] == 3
    assert [(s["session"], s["classes"], s["test_images"]) for s in results["sessions"]] == [
        (0, 4, 12),
        (1, 6, 18),
        (2, 8, 24),
    ]
    last = results["sessions"][-1]
    assert set(last["scores"]) == {"pooled", "composition", "combined"}
    assert last["accuracy"] == last["scores"]["composition"]["accuracy"] > 25  # Twice chance.


def test_a_session_leaves_all_that_is_frozen_bit_identical(finished):
    for session in (1, 2):
        before, after = (fscil_jax.load(finished, s).params for s in (session - 1, session))
        old = len(before["head"]["weights"])
        assert len(after["head"]["primitives"]) == old + 2
        after["head"] = {
            name: table[:old] if table.ndim else table for name, table in after["head"].items()
        }
        assert_identical(after, before)
    assert after["batch_stats"]["layer1"]["mean"].any()


@pytest.mark.slow
def test_test_images_influence_no_parameter_even_when_watched(photos, finished, tmp_path, capsys):
    noisy = shutil.copytree(photos, tmp_path / "noisy")
    for index, file in enumerate(noisy.glob("test/*/*")):
        save(np.random.default_rng(index).integers(256, size=(16, 16, 3), dtype=np.uint8), file)
    results = run(noisy, tmp_path / "run", train__watch=True)
    assert capsys.readouterr().err.count("for watching only") == 12
    assert results["summary"]["last_accuracy"] < results_in(finished)["summary"]["last_accuracy"]
    assert_same_checkpoints(tmp_path / "run", finished)


@pytest.mark.parametrize("session", [0, 1, 2])
def test_a_reloaded_session_gives_its_recorded_accuracy(photos, finished, tmp_path, session):
    learner = fscil_jax.load(shutil.copytree(finished, tmp_path / "moved"), session)
    files = [file for name in learner.class_names for file in (photos / "test" / name).iterdir()]
    truth = [learner.class_names.index(file.parent.name) for file in files]
    for name, figures in results_in(finished)["sessions"][session]["scores"].items():
        assert 100 * np.mean(learner.scores(files, name).argmax(1) == truth) == pytest.approx(
            figures["accuracy"]
        )


@pytest.mark.slow
def test_validation_opens_no_test_image_and_no_novel_class(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for file in (*data.glob("test/*/*"), *data.glob("train/class [67]/*")):
        file.write_text("broken")
    results = run(
        data,
        tmp_path / "run",
        protocol__validation=True,
        protocol__base_classes=6,
        protocol__sessions=1,
    )
    assert results["summary"]["tested_on"] == "validation"
    assert [(s["classes"], s["test_images"]) for s in results["sessions"]] == [(4, 8), (6, 12)]


def test_scalars_reach_tensorboard(finished):
    (file,), tags = (finished / "tensorboard").iterdir(), {}
    data = file.read_bytes()
    while data:  # A record is a length, a checksum, an event and another checksum.
        length = int.from_bytes(data[:8], "little")
        tags |= {
            value.tag: value.simple_value
            for value in Event.FromString(data[12 : 12 + length]).summary.value
        }
        data = data[16 + length :]
    assert tags["train_session_0/loss"] > 0
    assert tags["test/accuracy"] == pytest.approx(results_in(finished)["summary"]["last_accuracy"])


def test_init_from_repeats_the_run_without_training(photos, finished, tmp_path, monkeypatch):
    monkeypatch.delattr("fscil_jax.training.trainer.Trainer.run")
    assert run(photos, tmp_path / "same", init_from=str(finished)) == results_in(finished)
    assert_same_checkpoints(tmp_path / "same", finished)
    theirs, ours = (RunFolder(each).read_times() for each in (finished, tmp_path / "same"))
    assert ours["base_training"] == theirs["base_training"] == theirs["sessions"][0]["learning"]
    assert all(session["testing"] > 0 for session in ours["sessions"])
    other = run(photos, tmp_path / "other", init_from=str(finished), protocol__seed=1)
    assert other["summary"]["split_hash"] != results_in(finished)["summary"]["split_hash"]
    assert_same_checkpoints(tmp_path / "other", finished, sessions=1)
    shots = json.loads((tmp_path / "other/run.json").read_text())["sessions"][1]["shots"]
    assert [shot.split("/")[:2] for shot in shots] == [["train", "class 4"]] * 3 + [
        ["train", "class 5"]
    ] * 3


@pytest.mark.parametrize(
    ("keys", "fields", "message"),
    [
        ("backbone=resnet20", {}, "backbone.name is 'convnet5', not 'resnet20'"),
        ("", {"protocol__base_classes": 3}, "other base classes"),
        ("", {"data__train_per_class": 5}, "another train/test split"),
    ],
)
def test_init_from_refuses_another_base_session(photos, finished, tmp_path, keys, fields, message):
    with pytest.raises(UserError, match=message):
        run(photos, tmp_path / "run", keys, init_from=str(finished), **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train__epoch": 1}, "Did you mean 'train.epochs'"),
        ({"train__epochs": "many"}, "train.epochs cannot be 'many'"),
        ({"train__batch_size": 7}, "does not divide among 2 devices"),
        ({"protocol__sessions": 3}, "needs 4 . 3 x 2 = 10 classes, but the data has 8"),
        ({"protocol__shot": 9}, "'class 4' has 8 training images"),
        ({"protocol__shots": "official"}, "there are none for data.name"),
        ({"data__path": "nowhere"}, "There is no .*nowhere"),
        ({"method": "compp"}, "Did you mean 'comp'"),
        ({"backbone__frozen": True}, "would leave convnet5 random"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(photos, tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        run(photos, tmp_path / "run", **fields)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("size", [16, 80])
@pytest.mark.slow
def test_a_damaged_image_is_named_before_training(photos, tmp_path, size):
    file = shutil.copytree(photos, tmp_path / "data") / "test/class 7/2.png"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(UserError, match=r"class 7/2\.png is damaged"):
        run(tmp_path / "data", tmp_path / "run", view__size=size)
    assert not (tmp_path / "run").exists()


def test_divergence_is_a_message(photos, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*train\.learning_rate"):
        run(photos, tmp_path, train__learning_rate=1e12)
    assert not (tmp_path / "checkpoints").exists()


def test_a_run_never_overwrites_anything_else(photos, finished, tmp_path):
    before = contents(finished)
    with pytest.raises(
        UserError, match=r"seed was 0 and is now 1; train\.epochs was 12 and is now 2"
    ):
        run(photos, finished, train__epochs=2, seed=1)
    (shutil.copytree(photos, tmp_path / "data") / "test/class 0/0.png").unlink()
    with pytest.raises(UserError, match="images or shots differ"):
        run(tmp_path / "data", finished)
    save(picture(5, 0), shutil.copytree(photos, tmp_path / "edited") / "train/class 0/0.png")
    with pytest.raises(UserError, match="other contents"):
        run(tmp_path / "edited", finished)
    with pytest.raises(UserError, match="not empty"):
        run(photos, tmp_path / "data")
    assert run(photos, finished) == results_in(finished)
    assert contents(finished) == before
