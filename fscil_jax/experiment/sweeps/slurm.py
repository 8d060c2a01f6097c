"""Sending jobs to Slurm. The queue and the run folders are the only record of what is left."""

import re
import subprocess
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
import submitit
from etils import epath

from fscil_jax.core import console, paths
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.experiment.sweeps.engines import Failures, InTurn
from fscil_jax.experiment.sweeps.jobs import Job
from fscil_jax.experiment.sweeps.workers import Failure, Inheritance, Task
from fscil_jax.storage import files, lock
from fscil_jax.storage.run_folder import RunFolder

POLL_SECONDS = 15.0
MOST_REQUEUES = 50
_SET_HERE = "job-name", "output", "error", "signal", "array", "nodes", "ntasks", "ntasks-per-node"


@contextmanager
def on_slurm(
    options: Mapping[str, Any], root: RunFolder, inheritance: Inheritance
) -> Iterator["Slurm"]:
    """`options` are sbatch's, under their long names."""
    flags = {name.replace("_", "-"): value for name, value in options.items()}
    for name, value in flags.items():
        if not re.fullmatch(r"[a-z][a-z-]+", name) or "\n" in str(value):
            raise UserError(f"{name!r} is not a long option of sbatch, such as partition=gpu.")
        if name in _SET_HERE:
            raise UserError(f"The sweep sets sbatch's {name} itself. Leave it out.")
    if "time" not in flags:
        raise UserError("Slurm needs a time limit, such as --slurm='time=4:00:00 gres=gpu:1'.")
    if paths.is_remote(root.path):
        raise UserError("On Slurm, --workdir must be a folder on a disk that the nodes share.")
    _queued()  # Without Slurm, this fails before anything is written.
    files.make_folder(folder := root.path / "slurm")
    with lock.held(folder):
        yield Slurm(flags, folder, inheritance)


@dataclass
class Slurm:
    """Each submission has a folder under `folder`, with its cells' names, its script and log."""

    flags: dict[str, Any]
    folder: epath.Path
    inheritance: Inheritance
    width: int = 1

    def call(self, task: Task) -> Any:
        return Failure("For the time on a node, run fscil check there.")

    def run(self, jobs: Sequence[Job]) -> Failures:
        unsent, sent, failures = _groups(jobs), dict[str, list[Job]](), Failures()
        while unsent or sent:
            queued = _queued()
            for name in sent.keys() - queued:
                failures |= self._failures(name, sent.pop(name))
            busy = self._cells_of(queued)  # Also those that an earlier command submitted.
            for key, group in list(unsent.items()):
                if not any(job.cell.name in busy for job in group):
                    del unsent[key]
                    if left := [job for job in group if job.pending]:
                        sent[self._submit(left)] = left
            if unsent or sent:
                time.sleep(POLL_SECONDS)
        return failures

    def _cells_of(self, queued: set[str]) -> set[str]:
        ours = (child for child in self.folder.iterdir() if child.name in queued)
        return {cell for child in ours for cell in files.read_json(child / "cells.json")}

    def _submit(self, jobs: list[Job]) -> str:
        name = f"fscil-{uuid.uuid4().hex[:12]}"
        files.make_folder(folder := self.folder / name)
        files.write_json(folder / "cells.json", [job.cell.name for job in jobs])
        executor = submitit.SlurmExecutor(str(folder), max_num_timeout=MOST_REQUEUES)
        flags = {flag.replace("-", "_"): value for flag, value in self.flags.items()}
        cores = flags.get("cpus_per_task")  # Slurm 22.05's srun does not take it from sbatch.
        executor.update_parameters(
            job_name=name,
            ntasks_per_node=1,
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={cores}"] if cores else [],
            additional_parameters={"requeue": True} | flags,
        )
        try:
            submitted = executor.submit(_Batch(self.inheritance, cloudpickle.dumps(jobs), folder))
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"Slurm refused a job: {error}") from error
        console.say(
            f"Slurm job {submitted.job_id} has {len(jobs)} runs, from {jobs[0].cell.name}. "
            f"Its log is {submitted.paths.stdout}"
        )
        return name

    def _failures(self, name: str, jobs: list[Job]) -> Failures:
        if (report := self.folder / name / "failures.json").exists():
            return files.read_json(report)
        reason = f"Its Slurm job was cancelled or crashed. The log is in {report.parent}."
        return {job.cell.name: reason for job in jobs if job.pending}


@dataclass(frozen=True)
class _Batch(submitit.helpers.Checkpointable):
    """What one Slurm job does. submitit requeues it as it is, and its runs then resume."""

    inheritance: Inheritance
    jobs: bytes
    folder: epath.Path

    def __call__(self) -> None:
        self.inheritance.take()
        left = [job for job in cloudpickle.loads(self.jobs) if job.pending]
        try:
            files.write_json(self.folder / "failures.json", InTurn(LastUsed()).run(left))
        except KeyboardInterrupt:
            # The run has saved. A job that ended now would count as over, and not be requeued.
            while True:
                time.sleep(1)


def _groups(jobs: Sequence[Job]) -> dict[Any, list[Job]]:
    """A family goes together. So do the draws on a given base session, which share features."""
    keys: dict[str, Any] = {}
    groups = defaultdict[Any, list[Job]](list)
    for job in jobs:
        key = keys.setdefault(job.family, job.cell.steps if job.from_given else job.family)
        groups[key].append(job)
    return groups


def _queued() -> set[str]:
    """The names of the user's jobs that are waiting or running. Not every Slurm has `sacct`."""
    try:
        command = ["squeue", "--me", "--all", "--noheader", "--format=%j"]
        return set(
            subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        )
    except FileNotFoundError:
        raise UserError("--slurm needs Slurm's commands, and squeue was not found.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(
            f"squeue failed: {error.stderr.strip()}\nAny submitted jobs go on. Repeat the command."
        ) from error
