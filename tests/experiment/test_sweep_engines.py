"""Failing cells, workers and Slurm."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import submitit

from fscil_jax import UserError
from fscil_jax.experiment import preflight
from fscil_jax.experiment.sweeps import running, slurm, workers
from fscil_jax.experiment.sweeps.running import run_sweep
from tests.support import TINY, WITHOUT_TORCH, wait_for

PLUGIN = """
import json, os, pathlib, signal, time
import jax.numpy as jnp
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.plugins import HeadField, register

NOTES = pathlib.Path({notes!r})
ONE = jnp.ones(())


class Probe(PrototypeHead):
    act: HeadField[str] = "a"

    def enrol(self, params, session):
        if session.index == 0:
            note = {{"pid": os.getpid(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}}
            with (NOTES / self.act).open("a") as file:
                print(json.dumps(note | {{"one": float(ONE)}}), file=file)
            if self.act == "raise":
                raise ZeroDivisionError("on purpose")
            if self.act == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            while self.act == "wait" and not (NOTES / "go").exists():
                time.sleep(0.05)
        return super().enrol(params, session)


register("probe", Probe)
"""
PROBED = f"{TINY}:head=probe"


@pytest.fixture
def notes(tmp_path, registry, monkeypatch):
    """Loads a head that notes each process in which it enrols the base classes."""
    monkeypatch.syspath_prepend(WITHOUT_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(WITHOUT_TORCH), prepend=os.pathsep)
    (folder := tmp_path / "notes").mkdir()
    (tmp_path / "probe.py").write_text(PLUGIN.format(notes=str(folder)))
    registry.load(str(tmp_path / "probe.py"))
    return folder


@pytest.fixture
def borrowed(photos, finished):
    return {"data.path": str(photos), "init_from": str(finished), "protocol.sessions": 1}


def noted(file):
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def complete(root):
    return sorted(file.parent.name for file in root.glob("*/results.json"))


@pytest.mark.long
def test_a_failed_donor_costs_only_its_own_cell(photos, notes, tmp_path, fscil):
    err = fscil(
        "sweep",
        f"--config={PROBED}",
        "probe.act=raise,a",
        "--draws=2",
        f"--config.data.path={photos}",
        "--config.protocol.sessions=1",
        f"--workdir={tmp_path / 'sweep'}",
        status=1,
    ).err
    assert "2 of 4 runs failed" in err and "too few to be worth timing" in err
    assert "probe.act=raise,seed=0,draw=0: ZeroDivisionError: on purpose" in err
    assert "draw=1: It needs the base session of probe.act=raise,seed=0,draw=0" in err
    assert complete(tmp_path / "sweep") == [f"probe.act=a,seed=0,draw={i}" for i in (0, 1)]
    assert len(noted(notes / "raise")) == len(noted(notes / "a")) == 1


@pytest.mark.parametrize(
    ("devices", "visible", "jobs", "expected"),
    [
        (("gpu", 4), None, 2, [("0", [2, 3]), ("1", [5, 6])]),
        (("gpu", 2), "3, GPU-ab,-1,0", 4, [("3", [2, 3]), ("GPU-ab", [5, 6])]),
        (("cpu", 1), "0,1", 2, [(None, [2, 3]), (None, [5, 6])]),
        (("cpu", 1), None, 9, [(None, [core]) for core in (2, 3, 5, 6, 9)]),
    ],
)
def test_workers_share_only_what_the_user_allows(monkeypatch, devices, visible, jobs, expected):
    monkeypatch.setattr(workers, "_devices", lambda: devices)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 5, 6, 9}, raising=False)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert [(share.gpu, share.cores) for share in workers.shares(jobs)] == expected


def test_the_estimate_times_each_kind_once_and_scales_it(photos, tmp_path, monkeypatch, capsys):
    timed = []

    def ten_minutes_an_epoch(settings, folder, reused):
        timed.append(settings.method)
        return 600 * settings.train.epochs

    monkeypatch.setattr(running, "WORTH_TIMING", 0)
    monkeypatch.setattr(preflight, "base_session_seconds", ten_minutes_an_epoch)
    monkeypatch.setattr(running, "finish", lambda *_: ([], {}))
    axes = ["method=prototype,comp", "train.epochs=1,5"]
    run_sweep(TINY, axes, tmp_path, draws=2, fields={"data.path": photos})
    err = capsys.readouterr().err
    assert "8 runs, of which 4 train a base session" in err
    assert f"{2 * 6 * 32} images through the backbone, in about 2.0 hours" in err
    assert timed == ["prototype", "comp"] and "Timing a few steps" in err
    monkeypatch.setattr(running, "WORTH_TIMING", 6 * 32 + 1)  # Each kind takes as long to time.
    run_sweep(TINY, axes, tmp_path, fields={"data.path": photos})
    assert "too few to be worth timing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slurm": {"partition": "gpu"}}, "needs a time limit"),
        ({"slurm": {"time": 5, "job_name": "mine"}}, "sets sbatch's job-name"),
        ({"slurm": {"time": 5, "-p": True}}, "not a long option"),
        ({"slurm": {"time": "5\nls"}}, "not a long option"),
        ({"slurm": {"time": 5}}, "squeue was not found"),
        ({"slurm": {"time": 5}, "jobs": 2}, "does not go with"),
        ({"jobs": 0}, "at least 1"),
    ],
)
def test_bad_options_are_refused_before_any_run(photos, tmp_path, monkeypatch, options, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=message):
        run_sweep(TINY, ["power"], tmp_path, fields={"data.path": photos}, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_worker_has_a_gpu_and_outlives_a_crash(borrowed, notes, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_devices", lambda: ("gpu", 2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    sweep = partial(run_sweep, PROBED, draws=2, fields=borrowed)
    with pytest.raises(UserError, match=r"2 of 4(?s:.*)act=crash,seed=0,draw=0: .* SIGKILL"):
        sweep(["probe.act=crash,a"], tmp_path / "two", jobs=2)
    # Each base session was enrolled once, and so its second draw waited for it.
    (crashed,), (enrolled,) = noted(notes / "crash"), noted(notes / "a")
    assert (crashed["gpu"], enrolled["gpu"]) == ("5", "7")
    assert not psutil.pid_exists(enrolled["pid"])
    _, alone = sweep(["probe.act=a"], tmp_path / "one")
    for job in alone:
        beside = tmp_path / "two" / job.cell.name / "results.json"
        assert json.loads(beside.read_text()) == job.folder.read_results()


@pytest.mark.long
def test_a_killed_sweep_leaves_no_worker_and_resumes(borrowed, notes, tmp_path, fscil):
    flags = [f"--config.{name}={value}" for name, value in borrowed.items()]
    command = ["sweep", f"--config={PROBED}", "probe.act=wait,a", *flags]
    command += [f"--plugin={tmp_path / 'probe.py'}"]
    killed = [*command, f"--workdir={tmp_path / 'killed'}"]
    process = subprocess.Popen([sys.executable, "-m", "fscil_jax", *killed, "--jobs=2"])
    try:
        wait_for(lambda: noted(notes / "wait"), process)
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.wait()
    assert noted(notes / "wait")[0]["pid"] in {child.pid for child in children}

    def runs(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(runs, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    (notes / "go").touch()
    assert fscil(*killed).out == fscil(*command, f"--workdir={tmp_path / 'unbroken'}").out != ""


@pytest.mark.long
def test_slurm_requeues_and_gets_no_cell_twice(borrowed, notes, tmp_path, monkeypatch):
    submitted = {}

    class Local(submitit.LocalExecutor):
        def submit(self, batch):
            self.update_parameters(timeout_min=30)
            submitted[self.folder.name] = job = super().submit(batch)
            return job

    def queued():
        return {name for name, job in submitted.items() if not job.done()}

    def leave_once_it_runs():
        if noted(notes / "wait"):
            raise KeyboardInterrupt
        return queued()

    def release_once_requeued():
        if len(noted(notes / "wait")) == 2:
            (notes / "go").touch()
        return queued()

    monkeypatch.setattr(submitit, "SlurmExecutor", Local)
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0.05)
    root = tmp_path / "sweep"
    sweep = partial(run_sweep, PROBED, workdir=root, draws=2, fields=borrowed, slurm={"time": 30})
    try:
        monkeypatch.setattr(slurm, "_queued", leave_once_it_runs)
        with pytest.raises(KeyboardInterrupt):
            sweep(["probe.act=wait"])
        for number in (signal.SIGTERM, signal.SIGUSR2):  # As Slurm preempts.
            os.kill(noted(notes / "wait")[0]["pid"], number)
        monkeypatch.setattr(slurm, "_queued", release_once_requeued)
        with pytest.raises(UserError, match=r"2 of 4(?s:.*)ZeroDivisionError"):
            sweep(["probe.act=raise,wait"])
    finally:
        (notes / "go").touch()
    assert len(submitted) == len(noted(notes / "wait")) == 2
    assert complete(root) == [f"probe.act=wait,seed=0,draw={i}" for i in (0, 1)]


@pytest.mark.long
def test_the_parent_leaves_the_accelerator_to_others(borrowed, notes, tmp_path):
    """Any process that starts this platform fails. The plug-in makes an array as it loads."""
    flags = [f"--config.{name}={value}" for name, value in borrowed.items()]
    flags += [f"--plugin={tmp_path / 'probe.py'}", f"--workdir={tmp_path / 'sweep'}", "--jobs=2"]
    ended = subprocess.run(
        [sys.executable, "-m", "fscil_jax", "sweep", f"--config={PROBED}", *flags],
        env=os.environ | {"JAX_PLATFORMS": "absent"},
        capture_output=True,
        text=True,
    )
    assert "fscil: error: JAX cannot list this machine's devices" in ended.stderr


@pytest.mark.slow
def test_timing_a_base_session_writes_nothing(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(running, "WORTH_TIMING", 0)
    monkeypatch.setattr(preflight, "_BRIEFLY_SECONDS", 0.05)
    monkeypatch.setattr(preflight, "duration", lambda seconds: f"more than nothing: {seconds > 0}")
    monkeypatch.setattr(running, "finish", lambda *_: ([], {}))
    run_sweep(TINY, [], tmp_path, fields={"data.path": photos})
    assert "in about more than nothing: True" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
