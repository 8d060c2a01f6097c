"""The checks that train: three small sessions, watched from the inside."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from fscil_jax.backbones.transformers import ViT
from fscil_jax.config import Recipe
from fscil_jax.config.reading import override
from fscil_jax.config.settings import Settings
from fscil_jax.core import paths
from fscil_jax.core.registry import REGISTRY, Role
from fscil_jax.data.protocol import Task
from fscil_jax.experiment import initialisation
from fscil_jax.experiment.evaluation import Evaluator
from fscil_jax.interface import Session, Stage, Texts, Tree, tables
from fscil_jax.learner import learning, scoring
from fscil_jax.learner.model import Model
from fscil_jax.scores.transforms import normalise
from fscil_jax.storage import checkpoints
from fscil_jax.testing import textures
from fscil_jax.testing.finding import Finding
from fscil_jax.training import devices, partition
from fscil_jax.training.trainer import Observer, Snapshot

LEAST_GAIN = 20  # Points of base accuracy, over the same method with no step taken.
LEAST_NOVEL = 25  # Percent of the added classes' test images. Chance is 8.
MOST_DRIFT = 0.05  # Of an epoch's movement. Rounding alone stays far below.

_SMALL_VIT = {"family": "vit", "width": 32, "depth": 2, "heads": 2, "hidden": 64, "patch": 8} | {
    "epsilon": 0.01,  # Its class token starts at zero, where a smaller one gives huge gradients.
    "layer_scale": False,
}


def small_settings(role: Role, name: str, fields: Mapping[str, Any]) -> Settings:
    keys = {"method": "prototype", "backbone": fields.get("backbone.name", "convnet5")}
    keys |= {role: name} if role in ("method", "head", "backbone") else {}
    train = {"epochs": 16, "batch_size": 32, "learning_rate": 0.05, "precision": "float32"}
    if REGISTRY.get("method", keys["method"]).backbone_type is ViT:
        # Under a cosine scale of 16, a random ViT's first unclipped steps make all features alike.
        train |= {"clip_norm": 1.0, "epochs": 40}
    config = Recipe(**keys).config(
        {"train": train, "view": {"augment": "none", "normalisation": "half"}}
    )
    config.view.size = config.view.size if role == "backbone" else 16
    config.view.transforms = (name,) if role == "augmentation" else ()
    config.data.name = name if role == "data source" else "folder"
    for path, value in fields.items():
        override(config, path, value)
    return Settings.of(config)


@dataclass
class _Recorder(Observer):
    """Keeps a session's losses, and each stage's start and first two epochs."""

    saves_every_epoch = True
    losses: dict[int, list[float]] = field(default_factory=dict)
    snapshots: dict[int, list[Snapshot]] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)

    def start(self, stage: Stage, snapshot: Snapshot) -> None:
        self.stages.append(stage)
        self.save(snapshot._replace(optimiser=jax.device_get(snapshot.optimiser)))

    def save(self, snapshot: Snapshot) -> None:
        if len(kept := self.snapshots.setdefault(snapshot.stage, [])) < 3:
            kept.append(copy.deepcopy(snapshot))

    def log(self, stage: str | None, step: int, scalars: dict[str, float]) -> None:
        self.losses.setdefault(len(self.stages), []).append(scalars["loss"])


@dataclass
class _OneEpoch(Observer):
    """Resumes from a snapshot, and stops at the next."""

    saves_every_epoch = True
    snapshot: Snapshot
    device_count: int | None = None

    def resume(self) -> Snapshot:
        return self.snapshot

    def save(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        raise InterruptedError


class _Taught:
    """One session, with a copy of the parameters between its phases.

    Attributes:
        states: the parameters before the first phase, and after each.
        phases: each one's name, and the paths that it may change.
    """

    def __init__(self, model: Model, params: Tree, session: Session) -> None:
        self.session, self.recorder, self.states = session, _Recorder(), [params]
        with model.extractor.temporary():
            self._then(learning.begin, model)
            self._then(partial(learning.train, observer=self.recorder), model)
            self._then(learning.finish, model)
            self._then(_enrol, model)
        self.states[2:2] = [first.params for first, *_ in self.recorder.snapshots.values()]
        hooks = ["method", "head", *model.method.rewrites]
        self.phases = [
            ("begin", hooks),
            ("stages", []),
            *((f"stage {n}", _moved_by(stage)) for n, stage in enumerate(self.recorder.stages)),
            ("finish", hooks),
            ("enrol", ["head"]),
        ]

    def _then(self, phase: Callable[[Model, Tree, Session], Tree], model: Model) -> None:
        self.states.append(phase(model, copy.deepcopy(self.states[-1]), self.session))


def _enrol(model: Model, params: Tree, session: Session) -> Tree:
    """No text tower knows these classes, so each one's mean feature stands in for its name."""

    def texts() -> Texts:
        rows = np.asarray(normalise(tables.pooled_means(session.features(params))))
        return Texts(np.ones(len(rows), bool), rows, rows, tuple(rows[:, None]))

    return learning.enrol(model, params, replace(session, texts=texts))


def _moved_by(stage: Stage) -> list[str]:
    paths = [*stage.trainable, *stage.carry]
    if stage.update_statistics:
        paths.append("batch_stats")
    if stage.before_epoch:
        paths.append("method")
    return paths


def findings(settings: Settings, *, of_training: bool = True) -> Iterator[Finding]:
    """A head has no say in training, so it needs none of the checks `of_training`."""
    initial, tasks = initialisation.untrained(settings), textures.tasks(settings.view.size)
    needs_vit = settings.chosen_method.backbone_type is ViT and not settings.backbone.weights
    architecture = _SMALL_VIT if needs_vit else initial.architecture
    names = [task.class_names for task in tasks]
    model = Model(initial.settings, architecture, classes=sum(map(len, names)))
    history = list[_Taught]()
    evaluate, params = Evaluator(model, tasks), initial.params or model.random_params()
    for index in range(len(tasks)):
        *earlier, own = (task.train for task in tasks[: index + 1])
        session = learning.make_session(model, names[: index + 1], own, earlier)
        history.append(_Taught(model, params, session))
        params = history[-1].states[-1]

    base = history[0]
    yield _loss_falls(base.recorder)
    yield _only_trainable_leaves_move(history)
    untrained = learning.finish(model, copy.deepcopy(base.states[1]), base.session)
    untrained = _enrol(model, untrained, base.session)
    worse, better = (evaluate(p, 0).figures["accuracy"] for p in (untrained, base.states[-1]))
    yield Finding(
        "training beats no training",
        better >= worse + LEAST_GAIN,
        f"{better:.0f} % against {worse:.0f} %",
    )
    last = evaluate(params, len(tasks) - 1).figures
    novel = last["novel_accuracy"]
    yield Finding(
        "added classes are predicted", novel >= LEAST_NOVEL, f"{novel:.0f} % of their images"
    )
    yield _reloads(model, params, tasks, last)
    yield _padding_is_harmless(model, history[1].states[-1], tasks[0])
    if not of_training:
        return
    # Resuming on one device tests both at once. Only a failure needs telling apart.
    resumes = alone = _repeats("a stopped run resumes", model, history, 1)
    if devices.local_count() == 1:
        alone = Finding("", None, "this process has one")
    elif alone.passed is False:
        resumes = _repeats(resumes.check, model, history, devices.local_count())
    yield resumes
    yield alone._replace(check="one device equals several")


def _loss_falls(base: _Recorder) -> Finding:
    losses = next((losses for losses in base.losses.values() if len(losses) > 1), None)
    if not losses:
        return Finding("the loss falls", False, "no stage of the base session takes over 20 steps")
    return Finding(
        "the loss falls", losses[-1] < losses[0], f"from {losses[0]:.3g} to {losses[-1]:.3g}"
    )


def _only_trainable_leaves_move(history: list[_Taught]) -> Finding:
    check = "only trainable leaves move"
    for taught in history:
        for (phase, free), states in zip(taught.phases, pairwise(taught.states), strict=True):
            before, after = (partition.split(params, free)[1] for params in states)
            for path in sorted(before.keys() | after.keys()):
                if not np.array_equal(before.get(path, ()), after.get(path, ())):
                    where = f"{phase} of session {taught.session.index}"
                    return Finding(check, False, f"{path} changed in {where}")
    return Finding(check, True)


def _reloads(model: Model, params: Tree, tasks: list[Task], figures: Tree) -> Finding:
    check = "a checkpoint gives the same results"
    settings = Settings.of(model.settings.to_json())
    evaluate = Evaluator(Model(settings, model.architecture, classes=model.classes), tasks)
    stored = partition.complete(_through_a_checkpoint(params))
    try:
        return Finding(check, evaluate(stored, len(tasks) - 1).figures == figures)
    except (LookupError, AttributeError) as error:  # What it relies on was not stored.
        return Finding(check, False, repr(error))


def _padding_is_harmless(model: Model, params: Tree, task: Task) -> Finding:
    check = "padded class tables give the same scores"
    (features,) = model.extractor.stream(params, task.test[:4])
    exact = Model(model.settings, model.architecture, classes=scoring.class_count(model, params))
    found = [scoring.scorer(each, params)(features) for each in (exact, model)]
    same = jax.tree.map(lambda a, b: np.abs(a - b).max() <= 1e-3 * np.abs(a).max(), *found)
    return Finding(check, jax.tree.all(same))


def _repeats(check: str, model: Model, history: list[_Taught], device_count: int) -> Finding:
    """Whether an epoch of each stage comes out the same, from the checkpoint before it."""
    drifts = []
    for taught in history[:2]:
        for *_, first, second in taught.recorder.snapshots.values():
            again = _OneEpoch(
                first._replace(params=_through_a_checkpoint(first.params)), device_count
            )
            with suppress(InterruptedError):
                learning.learn(model, copy.deepcopy(taught.states[0]), taught.session, again)
            moved, gaps = (
                _squared_gaps(other.params, second.params) for other in (first, again.snapshot)
            )
            drift = (sum(gaps.values()) / (sum(moved.values()) or 1)) ** 0.5
            drifts.append(
                (drift, f"{max(gaps, key=gaps.__getitem__)} in session {taught.session.index}")
            )
    if not drifts:
        return Finding(check, None, "nothing trains")
    drift, where = max(drifts)
    detail = f"an epoch's change differs by {drift:.2%}"
    if drift > MOST_DRIFT:
        detail += f", most at {where}"
    return Finding(check, drift <= MOST_DRIFT, detail)


def _squared_gaps(params: Tree, other: Tree) -> dict[str, float]:
    ours, theirs = (partition.split(tree, ["backbone", "method"])[0] for tree in (params, other))
    return {
        path: float(np.square(np.asarray(leaf, float) - theirs[path]).sum())
        for path, leaf in ours.items()
    }


def _through_a_checkpoint(params: Tree) -> Tree:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints.save(folder := paths.locate(scratch) / "checkpoint", params)
        return checkpoints.load(folder)
