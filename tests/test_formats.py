"""Folders that released code wrote: one for each method and head, and some stopped half way."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import fscil_jax
from tests.fixtures.record_runs import RUNS, STOPPED, record
from tests.support import FIXTURES

LATER_FORMATS = {2: ("comp", "head_comp_plus")}
CASES = [(1, name) for name in RUNS]
CASES += [(version, name) for version, names in LATER_FORMATS.items() for name in names]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for version in (1, *LATER_FORMATS):
        with tarfile.open(FIXTURES / f"format_{version}/runs.tar.xz") as archive:
            archive.extractall(root / str(version), filter="data")
    return root


def assert_scores_as_recorded(folder, name, sessions, tolerance):
    recorded = json.loads(Path("scores.json").read_text())
    for session in sessions:
        learner, prefix = fscil_jax.load(folder, session), f"{name}/{session}/"
        keys = [key for key in recorded if key.startswith(prefix)]
        assert keys
        for key in keys:
            scores = learner.scores(np.load("images.npy"), key.removeprefix(prefix))
            np.testing.assert_allclose(
                scores, recorded[key], rtol=0, atol=tolerance * np.abs(recorded[key]).max()
            )


@pytest.mark.parametrize(("version", "name"), CASES)
def test_a_finished_run_keeps_its_scores(unpacked, monkeypatch, capsys, version, name):
    monkeypatch.chdir(unpacked / str(version))
    assert json.loads(Path(f"runs/{name}/run.json").read_text())["format"] == version
    assert_scores_as_recorded(f"runs/{name}", name, [1], 1e-4)
    record(name, f"runs/{name}")  # Its command is still its own, whatever defaults have changed.
    assert "This run is finished" in capsys.readouterr().err


@pytest.mark.parametrize(("version", "name"), [case for case in CASES if case[1] in STOPPED])
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_end(unpacked, monkeypatch, capsys, version, name):
    monkeypatch.chdir(unpacked / str(version))
    record(name, f"stopped/{name}")
    assert f"Resuming session {STOPPED[name]} at step" in capsys.readouterr().err
    assert_scores_as_recorded(f"stopped/{name}", name, [1], 1e-3)
    assert json.loads(Path(f"stopped/{name}/results.json").read_text())["format"] == version


def test_a_comp_plus_run_stopped_before_enrolling_keeps_its_whitening(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked / "1")
    Path("begun").mkdir()
    shutil.copy("runs/head_comp_plus/run.json", "begun")
    record("head_comp_plus", "begun")
    assert_scores_as_recorded("begun", "head_comp_plus", [1], 1e-3)
