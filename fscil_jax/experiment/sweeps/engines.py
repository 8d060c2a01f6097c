"""Running jobs on this machine: in turn, or side by side."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import cloudpickle

from fscil_jax.core import console
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.core.registry import REGISTRY
from fscil_jax.experiment.running import run_in
from fscil_jax.experiment.sweeps import workers
from fscil_jax.experiment.sweeps.grids import Cell
from fscil_jax.experiment.sweeps.jobs import Job
from fscil_jax.experiment.sweeps.workers import Failure, Inheritance, Task, Worker
from fscil_jax.training import devices

Failures = dict[str, str]  # Why each cell failed, by its name.
Setup = Callable[[], None] | None


class Engine(Protocol):
    width: int  # How many jobs it runs at once.

    def call(self, task: Task) -> Any:
        """What the task returns on a device that jobs run on, or else a `Failure`."""

    def run(self, jobs: Sequence[Job]) -> Failures:
        """Run each job after its donor. One that is stranded is left alone."""


class InTurn:
    width = 1

    def __init__(self, reused: LastUsed) -> None:
        self._reused = reused

    def call(self, task: Task) -> Any:
        return workers.attempt(task, self._reused)

    def run(self, jobs: Sequence[Job]) -> Failures:
        failures: Failures = {}
        for number, job in enumerate(jobs, start=1):
            if not job.stranded:
                console.say(f"\nRun {number} of {len(jobs)}: {job.cell.name}")
                failures |= _failures(job, self.call(_task(job)))
        return failures


class SideBySide:
    def __init__(self, team: list[Worker]) -> None:
        self._team, self.width = team, len(team)

    def call(self, task: Task) -> Any:
        self._team[0].begin(task)
        return self._team[0].outcome()

    def run(self, jobs: Sequence[Job]) -> Failures:
        waiting, failures = {job.cell.name: job for job in jobs}, Failures()
        busy: dict[Worker, Job] = {}
        while waiting or busy:
            unfinished = waiting.keys() | {job.cell.name for job in busy.values()}
            ready = [
                job
                for job in waiting.values()
                if not (job.donor and job.donor.cell.name in unfinished)
            ]
            idle = [worker for worker in self._team if worker not in busy]
            if not (ready and idle):
                worker = workers.first_done(list(busy))
                failures |= _failures(busy.pop(worker), worker.outcome())
                continue
            # A worker keeps to one family, whose features and programs it holds. Failing that,
            # base sessions go first, since others wait for them.
            worker, job = min(
                ((worker, job) for job in ready for worker in idle),
                key=lambda pair: (pair[0].family != pair[1].family, bool(pair[1].donor)),
            )
            del waiting[job.cell.name]
            if not job.stranded:
                number = len(jobs) - len(waiting)
                console.say(f"Run {number} of {len(jobs)}, in [{worker.number}]: {job.cell.name}")
                busy[worker], worker.family = job, job.family
                worker.begin(_task(job))
        return failures


@contextmanager
def on_this_machine(
    jobs: int, cells: Sequence[Cell], reused: LastUsed, setup: Setup
) -> Iterator[Engine]:
    if jobs < 1:
        raise UserError(f"jobs must be at least 1, not {jobs}.")
    if jobs == 1:
        yield InTurn(reused)
        return
    shares, inherited = workers.shares(jobs), inheritance(cells, setup)
    if len(shares) < jobs:
        console.say(f"Using --jobs={len(shares)}, since each job needs a GPU or a core of its own.")
    team = [Worker(number, share, inherited) for number, share in enumerate(shares, start=1)]
    try:
        yield SideBySide(team)
    finally:
        for worker in team:
            worker.stop()
        for worker in team:
            worker.join()


def batch_divisor(cells: Sequence[Cell]) -> int:
    return math.gcd(*(cell.settings.batch_divisor for cell in cells))


def inheritance(cells: Sequence[Cell], setup: Setup) -> Inheritance:
    """Plug-ins travel as classes, so those of a script or a notebook arrive too."""
    try:
        parts = cloudpickle.dumps(vars(REGISTRY))
    except Exception as error:
        raise UserError(
            f"A plug-in cannot be sent to another process: {error}. Make that object inside the "
            "function that uses it."
        ) from error
    start = partial(_start, setup, batch_divisor(cells), parts)
    return Inheritance(list(sys.path), cloudpickle.dumps(start))


def _start(setup: Setup, divisor: int, parts: bytes) -> None:
    if setup:
        setup()
    devices.use_cpu_cores(divisor)  # Before the parts, which may hold arrays.
    vars(REGISTRY).update(cloudpickle.loads(parts))


def _task(job: Job) -> Task:
    return partial(run_in, job.folder, job.settings)


def _failures(job: Job, outcome: Any) -> Failures:
    if not isinstance(outcome, Failure):
        return {}
    console.say(f"{job.cell.name} failed. {outcome.reason}")
    return {job.cell.name: outcome.reason}
