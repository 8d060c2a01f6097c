"""`fscil check`: whether a config will run on this machine, and how long its base session takes."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fscil_jax.config.settings import Settings
from fscil_jax.core import console, machine
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.core.trees import Tree
from fscil_jax.experiment import initialisation, running
from fscil_jax.experiment.identity import folder_for
from fscil_jax.experiment.resolving import Resolved, resolve
from fscil_jax.learner import learning
from fscil_jax.learner.model import Model
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices
from fscil_jax.training.memory import memory_advice
from fscil_jax.training.trainer import Trainer

TIMED_SECONDS = 5.0
_BRIEFLY_SECONDS = 1.0
_SAMPLED_BATCHES = 8
_MOST_LOSS_GAP = {"float32": 1e-3, "bfloat16": 5e-2}  # Relative.
_LEAST_COSINE = {
    "float32": 0.99,
    "bfloat16": 0.5,
}  # Of an untrained net's gradient, which is noisy.


class Line(NamedTuple):
    subject: str
    found: str
    seconds: float = 0  # That it expects the run to take.


def findings(request: Settings, workdir: str | None) -> Iterator[Line]:
    """Each as soon as it is known. A fault raises the `UserError` that the run would."""
    precision, free = devices.precision(request.train.precision), machine.shared_memory()
    yield Line("Devices", f"{devices.describe()}, training in {precision}")
    folder = folder_for(request, workdir)
    running.check(resolved := resolve(request, folder, LastUsed()), folder)
    yield Line("Run folder", f"{folder} can be written")
    settings, plan = resolved.settings, resolved.plan
    for line in plan.describe().splitlines():
        subject, found = line.split(": ", 1)
        yield Line(subject, found)
    room = machine.most_workers(3 * settings.view.size**2 * settings.train.batch_size)
    size = "not limited" if free is None else f"{free / 2**20:,.0f} MB free"
    yield Line("Shared memory", f"{size}; room for {min(room, machine.cores())} input workers")

    yield from _rehearsal(resolved, TIMED_SECONDS, compare=True)
    yield Line("Peak memory", _peak_memory())


def base_session_seconds(request: Settings, folder: RunFolder, reused: LastUsed) -> float:
    """About how long it will take here. This compiles one step, and times it for a moment."""
    with console.muted():
        lines = _rehearsal(resolve(request, folder, reused), _BRIEFLY_SECONDS, compare=False)
        return sum(line.seconds for line in lines)


def _rehearsal(resolved: Resolved, seconds: float, *, compare: bool) -> Iterator[Line]:
    settings, plan, initial = resolved.settings, resolved.plan, resolved.initial
    model, base = Model(settings, initial.architecture), plan.tasks[0]
    size_of_sample = settings.train.batch_size * (
        1 if settings.backbone.frozen else _SAMPLED_BATCHES
    )
    groups = base.train.positions_by_class().values()
    sample = base.train[
        np.concatenate([group[: -(-size_of_sample // len(groups))] for group in groups])
    ]
    sample = model.loader.preload(sample, model.cache)
    params, session = (
        initial.params or model.random_params(),
        learning.make_session(model, [base.class_names], sample),
    )
    trains = settings.train.epochs and initial.work is initialisation.Work.TRAIN
    if model.features_are_fixed or not trains:
        images = sum(len(task.train) + len(task.test) for task in plan.tasks)
        list(model.extractor.stream(params, sample[:1]))
        began = time.perf_counter()
        list(model.extractor.stream(params, sample))
        speed = len(sample) / (time.perf_counter() - began)
        yield Line("Speed", f"features of {speed:,.1f} images a second")
        yield _expected(images / speed, f"to extract those of {images:,} images")
    elif stages := tuple(
        model.method.stages(params := learning.begin(model, params, session), session)
    ):
        with memory_advice():
            trainer = learning.make_trainer(model, params, stages[0])
            if compare:
                yield _against_the_cpu(model, params, trainer)
            steps = (
                stages[0].training.epochs
                * replace(trainer.order, examples=len(base.train)).steps_per_epoch
            )
            yield from _timings(trainer, params, steps, seconds)


def _against_the_cpu(model: Model, params: Tree, trainer: Trainer) -> Line:
    """On a small batch, so that the CPU's takes seconds."""
    training, count = trainer.stage.training, devices.local_count()
    small = {"batch_size": count * -(-8 // count), "accumulation": 1, "warmup_steps": 0}

    def one_step(precision: str, **fields: Any) -> tuple[float, np.ndarray]:
        stage = replace(
            trainer.stage,
            training=training.model_copy(update=small | {"precision": precision, "epochs": 1}),
            steps_per_epoch=1,
            order=None,
            images_per_class=None,
        )
        own = replace(learning.make_trainer(model, params, stage), **fields)
        step, state, frozen = own.start(params, optax.scale(-1))
        ((group, _),) = own.groups(range(1))
        copies = jax.tree.map(lambda x: np.stack([x] * count), (state, frozen))
        after, terms = jax.tree.map(lambda x: np.asarray(x)[0], step(*copies, group))
        moves = (np.ravel(after.trainable[path] - leaf) for path, leaf in state.trainable.items())
        return float(terms.values[0, terms.names.index("loss")]), np.concatenate(
            list(moves)
        ).astype(float)

    precision = devices.precision(training.precision)
    (loss, move), (expected, true_move) = (
        one_step(precision),
        one_step("float32", mapping=devices.on_one_cpu),
    )
    cosine = move @ true_move / (np.linalg.norm(move) * np.linalg.norm(true_move))
    found = (
        f"loss {loss:.4f} against the CPU's {expected:.4f}; gradients at a cosine of {cosine:.3f}"
    )
    if not (
        abs(loss - expected) <= _MOST_LOSS_GAP[precision] * abs(expected)
        and cosine >= _LEAST_COSINE[precision]
    ):
        raise UserError(f"One step differs too much here: {found}. Try train.precision=float32.")
    return Line("One step", found)


def _timings(trainer: Trainer, params: Tree, steps: int, seconds: float) -> Iterator[Line]:
    step, state, frozen = trainer.start(params)
    state, frozen = devices.replicate((state, frozen))
    with closing(trainer.groups(range(max(steps, 10_000)))) as batches:
        first, together = next(batches)
        state, _ = jax.block_until_ready(step(state, frozen, first))
        began, done = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            (state, _), done = jax.block_until_ready(step(state, frozen, first)), done + 1
        a_step, began = (time.perf_counter() - began) / done / together, time.perf_counter()
        for done, _ in enumerate(batches, start=1):  # noqa: B007
            if time.perf_counter() - began > seconds:
                break
        a_batch = (time.perf_counter() - began) / done / together
    rows = trainer.order.rows
    yield Line("Speed", f"{rows / a_step:,.0f} images a second")
    verdict = "keeps up" if a_batch < a_step else "holds training back; give it more cores"
    yield Line("Input", f"{rows / a_batch:,.0f} images a second, which {verdict}")
    yield _expected(steps * max(a_step, a_batch), f"for the base session's {steps:,} steps")


def _expected(seconds: float, purpose: str) -> Line:
    return Line("Expected", f"{duration(seconds)} {purpose}", seconds)


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 3600 else f"{seconds / 60:.1f} minutes"


def _peak_memory() -> str:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return f"{host / 2**30:.1f} GB on the host" + (
        f", {device / 2**30:.1f} GB on a device" if device else ""
    )
