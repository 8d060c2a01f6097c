"""A frozen backbone, stored once in a run folder."""

import shutil

import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError
from fscil_jax.storage import checkpoints
from fscil_jax.storage.run_folder import RunFolder
from tests.analysis.support import restamped
from tests.support import FIXTURES, assert_identical, assert_same_checkpoints, run

BACKBONE = {
    "backbone": {"kernel": np.arange(6.0).reshape(2, 3)},
    "batch_stats": {"mean": np.ones(3)},
}


def params_of(session):
    return BACKBONE | {"head": {"rows": np.full(2, session)}}


def shared_in(folder):
    return list(folder.glob("checkpoints/frozen_*"))


def test_any_session_loads_from_a_moved_folder_and_without_the_others(tmp_path):
    folder = RunFolder(tmp_path / "run")
    changed = params_of(2) | {"backbone": {"kernel": np.zeros((2, 3))}}
    for session, params in enumerate([params_of(0), params_of(1), changed]):
        folder.save_session(session, params, frozen=True)
    moved = (tmp_path / "run").rename(tmp_path / "moved [1]")
    shutil.rmtree(moved / "checkpoints/session_00")
    assert len(shared_in(moved)) == 2
    folder = RunFolder(moved)
    assert_identical(folder.load_session(1), params_of(1))
    assert_identical(folder.load_session(2), changed)
    for shared in shared_in(moved):
        shutil.rmtree(shared)
    with pytest.raises(checkpoints.DamagedError, match=r"shared backbone, .*frozen_.* is missing"):
        folder.load_session(1)


def test_a_bucket_holds_it_once_too(bucket):
    for session in range(2):
        RunFolder(bucket / "run").save_session(session, params_of(session), frozen=True)
    assert len(list((bucket / "run/checkpoints").iterdir())) == 3
    assert_identical(RunFolder(bucket / "run").load_session(1), params_of(1))


def test_damage_is_refused_and_then_mended_by_the_same_command(photos, tmp_path):
    keys = "backbone=dinov2_small,method=prototype"
    fields = {"backbone__weights": str(FIXTURES / "pretrained/dinov2"), "view__size": 32}
    fields["data__calibration_images"] = 0
    first, second = tmp_path / "first", tmp_path / "second"
    results = run(photos, first, keys, **fields)
    assert run(photos, second, keys, init_from=str(first), **fields) == results
    (shared,) = shared_in(first)
    largest = max(filter(lambda f: f.is_file(), shared.rglob("*")), key=lambda f: f.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    with pytest.raises(checkpoints.DamagedError, match="frozen_"):
        fscil_jax.load(first)
    trained = shutil.copytree(first, tmp_path / "trained")
    config = RunFolder(trained).read_manifest().config
    restamped(trained, config=config | {"train": config["train"] | {"epochs": 1}})
    with pytest.raises(UserError, match="session_00 is intact, and to train again would replace"):
        fscil_jax.run(trained / "run.json", trained)
    assert run(photos, first, keys, **fields) == results
    assert_same_checkpoints(first, second)
