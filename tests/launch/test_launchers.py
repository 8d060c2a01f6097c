"""The command lines for TPUs and Slurm. None of them reaches Google Cloud or a cluster here."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from jax._src.clusters import ClusterEnv

from launch import tpu

RUN = ["--config=configs/mini.py", "--workdir=gs://b/it's my run; $(touch x)"]
SLICE = ["--topology=4x4", "--project=p"]
HOSTS = ["mine-ab12", "mine-cd34"]


@pytest.fixture
def launched(monkeypatch):
    """The exit status, and what follows `gcloud compute` in each command."""
    monkeypatch.setattr(tpu.shutil, "which", lambda name: name)
    monkeypatch.setattr(tpu, "_SHIPPED", ("launch",))

    def launch(*flags, failing=None):
        commands = []

        def gcloud(command, **options):
            commands.append(command[2:])
            if failing and failing in command:
                raise subprocess.CalledProcessError(3, command)
            listed = "".join(f"projects/p/zones/us-east5-b/instances/{host}\n" for host in HOSTS)
            return subprocess.CompletedProcess(command, 0, listed)

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", gcloud)
            return tpu.main(["mine", "--zone=us-east5-b", *flags, "--", *RUN]), commands

    return launch


@pytest.mark.parametrize(
    ("machine", "image"),
    [
        ("ct6e-standard-8t", "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"),
        ("tpu7x-standard-4t", "ubuntu-accel-2404-amd64-tpu-tpu7x"),
    ],
)
def test_one_vm_is_a_compute_engine_instance(launched, machine, image):
    status, (create, *others) = launched(f"--create={machine}", "--spot")
    assert status == 0 and create[:3] == ["instances", "create", "mine"]
    assert set(create) >= {
        f"--machine-type={machine}",
        f"--image-family={image}",
        "--image-project=ubuntu-os-accelerator-images",
        "--maintenance-policy=TERMINATE",
        "--provisioning-model=SPOT",
        "--scopes=cloud-platform",
    }
    assert [command[0] for command in others] == ["scp", "ssh", "ssh", "ssh"]
    assert "--multihost" not in str(others)


def test_a_slice_is_a_managed_group_and_every_host_runs(launched):
    _, commands = launched("--create=ct6e-standard-4t", "--spot", *SLICE)
    template, policy, group, wait, listing, *others = commands
    assert template[:3] == ["instance-templates", "create", "mine"]
    assert "--instance-termination-action=STOP" in template
    assert shlex.join(policy) == (
        "resource-policies create workload-policy mine --region=us-east5 --type=high-throughput "
        "--accelerator-topology=4x4 --project=p"
    )
    assert shlex.join(group) == (
        "instance-groups managed create mine --zone=us-east5-b --size=4 --template=mine "
        "--workload-policy=projects/p/regions/us-east5/resourcePolicies/mine "
        "--target-size-policy-mode=bulk --default-action-on-vm-failure=do-nothing --project=p"
    )
    assert (wait[2], listing[2]) == ("wait-until", "list-instances")
    assert [command[2] for command in others[:2]] == [f"{host}:" for host in HOSTS]
    assert sorted(command[1] for command in others if "--multihost" in str(command)) == HOSTS


def test_earlier_tpus_are_reached_through_the_tpu_api(launched):
    _, commands = launched("--tpu-api")
    assert [c[:3] for c in commands] == [["tpus", "tpu-vm", verb] for verb in ["scp"] + ["ssh"] * 3]
    assert all("--worker=all" in command for command in commands)


def test_a_failed_command_stops_the_launch_and_a_dry_run_runs_none(launched, capsys):
    assert launched("--dry-run", *SLICE) == (0, [])
    assert capsys.readouterr().out.count("gcloud compute ssh EACH_HOST") == 3
    status, commands = launched(failing="scp")
    assert status == 3 and len(commands) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--create=v6e-8"], "takes a machine type"),
        (["--create=tpu9-standard-4t"], "give --image-family"),
        (["--create=ct6e-standard-4t", "--topology=4x4"], "needs --project"),
        (["--create=ct6e-standard-4t", "--topology=2x2", "--project=p"], "not several hosts"),
        (["--spot"], "need --create"),
        (["--tpu-api", "--topology=4x4"], "takes no --create or --topology"),
        (["--", "--config=mini", "--workdir=local"], "--workdir=gs://"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_billed(capsys, flags, message):
    with pytest.raises(SystemExit):
        tpu.parse(["mine", "--zone=z", "--dry-run", *flags])
    assert message in capsys.readouterr().err


def test_a_hosts_shell_keeps_arguments_as_text_and_reports_the_runs_status(launched, tmp_path):
    python = tmp_path / "fscil-jax/.venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nexit 7\n')
    python.chmod(0o755)
    _, (*_, start, follow) = launched()
    start, follow = (command[-1].removeprefix("--command=") for command in (start, follow))
    shell = {"shell": True, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 60}
    subprocess.run(start, check=True, **shell)
    followed = subprocess.run(follow, **shell)
    assert followed.stdout.splitlines() == ["launch/run.py", *RUN]
    assert followed.returncode == 7


def test_the_manuals_slurm_command_gives_each_task_a_gpu_that_it_sees(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/hardware.md").read_text()
    flags = dict(re.findall(r"--([\w-]+)=(\S+)", re.search("^srun .*", manual, re.M)[0]))
    assert flags["gpu-bind"] == "none" and "gpus-per-task" not in flags  # So each sees them all.
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "8"}
    chosen = []
    for task in range(int(flags["ntasks-per-node"])):
        ranks = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(task))
        for name, value in (job | ranks).items():
            monkeypatch.setenv(name, value)
        chosen += ClusterEnv.auto_detect_unset_distributed_params(*[None] * 4, "slurm", 1)[3]
    assert chosen == list(range(int(flags["gpus-per-node"])))
