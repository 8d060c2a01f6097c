import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError
from fscil_jax.storage import checkpoints, lock
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import trainer
from tests.support import (
    ROOT,
    TINY,
    assert_same_checkpoints,
    finish,
    has_snapshot,
    run,
    start,
    wait_for,
)

OFTEN = {"TEST_SAVE_EVERY_EPOCH": "1"}


def assert_same_run(folder, other):
    assert (folder / "results.json").read_text() == (other / "results.json").read_text()
    assert_same_checkpoints(folder, other)
    assert not (folder / "snapshots").exists()


def crash_after_snapshots(count, monkeypatch, *arguments):
    save, saved = RunFolder.save_snapshot, []

    def save_then_crash(*arguments):
        saved.append(save(*arguments))
        if len(saved) == count:
            raise SystemError

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(trainer, "SAVE_SECONDS", 0)
        patch.setattr(RunFolder, "save_snapshot", save_then_crash)
        run(*arguments)


def damage(checkpoint):
    file = max(
        (file for file in checkpoint.rglob("*") if file.is_file()),
        key=lambda file: file.stat().st_size,
    )
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.slow
def test_sigterm_saves_and_a_second_command_is_refused_meanwhile(photos, finished, tmp_path):
    process = start(photos, tmp_path, environment=OFTEN)
    try:
        wait_for(lambda: has_snapshot(tmp_path), process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="Another command is running"):
            run(photos, tmp_path)
        process.send_signal(signal.SIGTERM)
    finally:
        process.send_signal(signal.SIGCONT)
    assert "Repeat the command to resume" in finish(process, status=143)[1]
    assert not (tmp_path / "results.json").exists()
    run(photos, tmp_path)
    assert_same_run(tmp_path, finished)


@pytest.mark.long
def test_ctrl_c_reaches_the_workers_too_and_still_saves(photos, tmp_path):
    flags = (
        "--config.view.augment=crop_flip",
        "--config.data.workers=1",
        "--config.train.epochs=900",
    )
    process = start(photos, tmp_path, *flags, start_new_session=True)
    try:
        wait_for(
            lambda: any(f.stat().st_size > 200 for f in tmp_path.glob("tensorboard/*")), process
        )
        os.killpg(process.pid, signal.SIGINT)
    finally:
        finish(process, status=130)
    assert has_snapshot(tmp_path)


def unfinished_saves(folder):
    saves = [path for kind in ("snapshots", "checkpoints") for path in folder.glob(f"{kind}/*")]
    return {path for path in saves if not (path / "checksums.json").exists()}


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.long)])
@pytest.mark.slow
def test_kill_9_at_random_moments(photos, finished, tmp_path, kills):
    rng, landed, during_save = np.random.default_rng(kills), 0, 0
    folder = tmp_path / "run"
    while landed < kills or not during_save:
        process, stale = start(photos, folder, environment=OFTEN), unfinished_saves(folder)
        try:
            process.stderr.readline()  # The imports are over, so there is something to break.
            if landed % 2:
                time.sleep(rng.uniform(0, 5))
            else:
                skipped = rng.integers(3)
                while process.poll() is None and len(unfinished_saves(folder) - stale) == 0:
                    time.sleep(0.002)
                time.sleep(skipped * rng.uniform(0, 0.3))
        finally:
            process.kill()
        err = process.communicate()[1]
        assert process.returncode in (0, -signal.SIGKILL) and "WARNING" not in err, err
        landed += process.returncode != 0
        during_save += bool(unfinished_saves(folder) - stale)
        if process.returncode == 0:
            assert_same_run(folder, finished)
            shutil.rmtree(folder)
    run(photos, folder)
    assert_same_run(folder, finished)


@pytest.mark.long
def test_a_full_disk_loses_nothing(photos, finished, tmp_path, monkeypatch, capsys):
    crash_after_snapshots(3, monkeypatch, photos, tmp_path)
    # A limit on the size of files fails writes as a full disk does, and needs no privileges.
    limited = (
        "import resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, (30_000, 30_000));"
        "from fscil_jax.cli import main; sys.exit(main())"
    )
    command = [
        sys.executable,
        "-c",
        limited,
        "run",
        f"--config={TINY}",
        f"--config.data.path={photos}",
        f"--workdir={tmp_path}",
    ]
    _, err = finish(
        subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ),
        status=1,
    )
    assert "If the disk is full" in err.splitlines()[-1]
    run(photos, tmp_path)
    assert "Resuming session 0 at step 12" in capsys.readouterr().err
    assert_same_run(tmp_path, finished)


@pytest.mark.slow
def test_a_damaged_snapshot_falls_back_to_the_one_before(
    photos, finished, tmp_path, monkeypatch, capsys
):
    crash_after_snapshots(5, monkeypatch, photos, tmp_path)
    earlier, newest = sorted(RunFolder(tmp_path).path.glob("snapshots/*"))
    damage(Path(newest))
    checkpoints.save(earlier, checkpoints.load(earlier) | {"seconds": 1e6})
    run(photos, tmp_path)
    assert 1e6 < RunFolder(tmp_path).read_times()["base_training"] < 2e6
    err = capsys.readouterr().err
    assert "is damaged" in err and "Resuming session 0 at step 16" in err
    assert_same_run(tmp_path, finished)


def test_a_damaged_checkpoint_is_named_and_made_again(photos, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    damage(folder / "checkpoints/session_02")
    with pytest.raises(UserError, match="session_02 is damaged"):
        fscil_jax.load(folder)
    run(photos, folder)
    assert "Falling back" in capsys.readouterr().err
    before, after = (RunFolder(each).read_times()["sessions"] for each in (finished, folder))
    assert len(after) == 3 and after[0] == before[0] and after[2] != before[2]
    assert_same_run(folder, finished)


@pytest.mark.slow
def test_in_a_bucket_a_preempted_run_resumes(photos, finished, bucket, monkeypatch, capsys):
    folder = bucket / "runs" / "tiny"
    crash_after_snapshots(2, monkeypatch, photos, folder)
    (folder / lock.NAME / "lease").write_text("left by a machine that is gone")
    assert run(photos, folder) == json.loads((finished / "results.json").read_text())
    assert "Resuming session 0 at step 8" in capsys.readouterr().err
    assert_same_run(folder, finished)
    assert list((folder / "tensorboard").iterdir())


def test_in_a_bucket_a_live_run_keeps_its_folder(photos, bucket):
    with lock.held(bucket / "run") as check:
        with pytest.raises(UserError, match="Another command is running"):
            run(photos, bucket / "run")
        check()
        # Had it stalled and been replaced, it would stop before its next write.
        with pytest.raises(UserError, match="Another command is running"):
            for _ in range(200):
                (bucket / "run" / lock.NAME / "lease").write_text("a newer command")
                time.sleep(0.05)
                check()
