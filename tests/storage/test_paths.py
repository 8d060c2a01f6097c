"""Any legal path works, and what is saved has been read back."""

import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

import fscil_jax
from fscil_jax import UserError, analysis
from fscil_jax.storage import checkpoints
from fscil_jax.storage.run_folder import RunFolder
from tests.experiment.test_resuming import damage
from tests.support import assert_identical, assert_same_checkpoints, picture, run

PIECES = [*"[]*?{}%#|:&;'\"\\ ~$=,\n\té猫", "[v1]", "%20", ".orbax-checkpoint-tmp", "\udce9"]
TREE = {"a": {"b": np.arange(3.0)}}


def odd_name(seed):
    return "x".join(np.random.default_rng(seed).permutation(PIECES)[:9])


def test_a_checkpoint_opens_under_any_name(tmp_path):
    for name in ("x".join(PIECES), *map(odd_name, range(6))):
        checkpoints.save(folder := epath.Path(tmp_path, name, "session_00"), TREE)
        assert_identical(checkpoints.load(folder), TREE)
        assert_identical(
            checkpoints.load(epath.Path(folder.parent.rename(tmp_path / "plain"), "session_00")),
            TREE,
        )
        shutil.rmtree(tmp_path / "plain")


@pytest.mark.parametrize("name", ["cal [v1]", odd_name(7)])
def test_a_run_in_an_odd_folder_opens_grows_and_is_found(photos, finished, tmp_path, name):
    data = shutil.copytree(photos, tmp_path / name / "photos")
    results = run(data, folder := tmp_path / name / name, init_from=str(finished))
    assert_same_checkpoints(folder, finished)
    assert fscil_jax.run(folder / "run.json", folder) == results
    assert analysis.table(folder.parent).rows[0].runs == 1
    fscil_jax.load(folder).remove_classes("class 7").save(folder / name)
    assert len(fscil_jax.load(folder / name).class_names) == 7
    assert os.listdir(tmp_path) == [name]


def test_an_earlier_snapshot_stays_until_a_later_one_reads_back(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    for step in (1, 2):
        folder.save_snapshot((0, 0, step), TREE)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="reads back differently"):
        patch.setattr(ocp.Checkpointer, "restore", lambda *_: {"a": {"b": np.zeros(3)}})
        folder.save_snapshot((0, 0, 3), TREE)
    assert folder.newest_snapshot(0)[0] == (0, 0, 2)
    assert len(list(tmp_path.glob("snapshots/*/checksums.json"))) == 2


def test_a_damaged_early_checkpoint_of_a_finished_run_is_named(photos, finished, tmp_path):
    damage(shutil.copytree(finished, tmp_path / "run") / "checkpoints/session_00")
    with pytest.raises(UserError, match="session_00 is damaged"):
        run(photos, tmp_path / "run")


def test_a_run_starts_clean_in_the_folder_of_a_killed_add(photos, finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            RunFolder,
            "write_manifest",
            lambda self, _: shutil.copytree(self.path, tmp_path / "killed"),
        )
        fscil_jax.load(finished).add_classes({"heron": picture(20, 0)}).save(tmp_path / "added")
    run(photos, tmp_path / "killed", init_from=str(finished))
    assert RunFolder(tmp_path / "killed").saved_sessions() == [0, 1, 2]
    assert_same_checkpoints(tmp_path / "killed", finished)
