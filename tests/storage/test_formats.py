"""Folders that released code wrote: one for each method and head, and some stopped half way."""

import json
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError
from tests.fixtures.record_runs import OF_FORMAT_1, RIVALS, record
from tests.support import FIXTURES

ARCHIVES = {
    "format_1/runs": OF_FORMAT_1,
    "format_2/runs": ("comp", "head_comp_plus"),
    "format_2/rivals": RIVALS,
    "format_3/runs": ("comp", "head_comp_plus"),
}
FINISHED = [(archive, name) for archive, names in ARCHIVES.items() for name in names]
STOPPED = {  # In which session.
    **{("format_1/runs", name): 0 for name in ("comp", "adam")},
    **{("format_1/runs", name): 1 for name in ("icarl", "fsc")},
    ("format_2/runs", "comp"): 0,
    ("format_3/runs", "comp"): 0,
    **{("format_2/rivals", name): 0 for name in ("cec", "savc")},
    **{("format_2/rivals", name): 1 for name in ("warp", "sec_prompt")},
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for name in ARCHIVES:
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(root / name, filter="data")
    return root


def format_of(file):
    return json.loads(Path(file).read_text())["format"]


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


@pytest.mark.parametrize(("archive", "name"), FINISHED)
def test_a_finished_run_keeps_its_scores(unpacked, monkeypatch, capsys, archive, name):
    monkeypatch.chdir(unpacked / archive)
    assert archive.startswith(f"format_{format_of(f'runs/{name}/run.json')}")
    assert_scores_as_recorded(f"runs/{name}", name, [1], 1e-4)
    fscil_jax.run(f"runs/{name}/run.json", f"runs/{name}")
    assert "This run is finished" in capsys.readouterr().err


@pytest.mark.parametrize(("archive", "name"), STOPPED)
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_end(unpacked, monkeypatch, capsys, archive, name):
    monkeypatch.chdir(unpacked / archive)
    fscil_jax.run(f"stopped/{name}/run.json", f"stopped/{name}")
    assert f"Resuming session {STOPPED[archive, name]} at step" in capsys.readouterr().err
    assert_scores_as_recorded(f"stopped/{name}", name, [1], 1e-3)
    assert archive.startswith(f"format_{format_of(f'stopped/{name}/results.json')}")


def test_a_command_whose_defaults_have_changed_is_given_one_that_works(
    fscil, unpacked, monkeypatch
):
    monkeypatch.chdir(unpacked / "format_1/runs")
    with pytest.raises(UserError, match=r"comp_plus\.blend was False and is now True") as refusal:
        record("head_comp_plus", "runs/head_comp_plus")
    _, *command = shlex.split(str(refusal.value).splitlines()[-1])
    assert "This run is finished" in fscil(*command).err


@pytest.mark.parametrize("archive", ["format_1/runs", "format_2/runs"])
def test_an_old_comp_plus_run_opens_with_the_primitives_of_a_new_class(unpacked, archive):
    learner = fscil_jax.load(unpacked / archive / "runs/head_comp_plus")
    more = learner.add_classes({"new": np.load(unpacked / archive / "images.npy")})
    primitives = learner.params["head"]["primitives"]
    np.testing.assert_array_equal(more.params["head"]["primitives"][:-1], primitives)
    assert "signs" not in learner.params["head"]


def test_a_comp_plus_run_stopped_before_enrolling_keeps_its_whitening(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked / "format_1/runs")
    Path("begun").mkdir()
    shutil.copy("runs/head_comp_plus/run.json", "begun")
    fscil_jax.run("begun/run.json", "begun")
    assert_scores_as_recorded("begun", "head_comp_plus", [1], 1e-3)
