"""Many heads and draws of the shots on one backbone, with each image's features extracted once.

The figures are those of `fscil sweep --draws`. This also times each session apart from its
features, and writes no folder for each head and draw.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import fscil_jax
from benchmarks.measuring import plus_minus
from fscil_jax import console
from fscil_jax.analysis.sweeps import grids
from fscil_jax.analysis.sweeps.sweeping import mean_and_interval
from fscil_jax.caching import LastUsed
from fscil_jax.config import read_config
from fscil_jax.data.dataset import Examples
from fscil_jax.data.plan import make_plan
from fscil_jax.data.protocol import Task
from fscil_jax.experiment import origins
from fscil_jax.experiment.evaluation import Evaluator
from fscil_jax.experiment.resolving import resolve
from fscil_jax.interface import FeatureStream, Session, Tree
from fscil_jax.learner.model import Model
from fscil_jax.storage.run_folder import RunFolder

Fields = dict[str, Any]


def parse_fields(pairs: Sequence[str]) -> Fields:
    """From a command line's FIELD=VALUE arguments."""
    return dict(pair.split("=", 1) for pair in pairs)


@dataclass(frozen=True)
class Outcome:
    """`last` has each draw's last session. `session_ms` leaves out extracting the features."""

    first: float
    last: list[Fields]
    session_ms: float

    def cells(self) -> list[str]:
        """The first accuracy, then the last one, its harmonic mean and its novel-only accuracy."""
        spread = (
            plus_minus(*mean_and_interval([last[name] for last in self.last]))
            for name in ("accuracy", "harmonic_mean", "novel_only_accuracy")
        )
        return [f"{self.first:.2f}", *spread]


class Bench:
    """Trains `config` into `folder`, unless that is done already or the backbone is frozen."""

    def __init__(self, config: str, fields: Fields, folder: Path, draws: int) -> None:
        self._config, self._fields, self._folder, self._draws = config, fields, folder, draws
        self._streams: dict[Any, list[Any]] = {}
        self._reused = LastUsed()

    def test(self, head: str | None = None, **own: Any) -> Outcome:
        """A head, by default the method's, with some of its `own` fields changed."""
        chosen = {"head": head} | {f"{head}.{name}": value for name, value in own.items()}
        model = self._model_with(chosen if head else {})
        settings, evaluate, times = model.settings, Evaluator(model, self._tasks[0]), []

        def enrol(params: Tree, tasks: Sequence[Task]) -> Tree:
            session = model.session([task.class_names for task in tasks], tasks[-1].train)
            session = replace(session, features=partial(self._features, model, session))
            if not session.index:
                return model.enrol(params, session)
            for augment in {False, settings.head == "comp"}:  # Extract before the clock starts.
                list(session.features(params, augment=augment))
            began = time.perf_counter()
            params = model.enrol(params, session)
            times.append(1000 * (time.perf_counter() - began))
            return params

        with console.muted():
            start: Tree = (self._origin.params or {}) | {"head": {}}
            enrolling = {k: v for k, v in own.items() if not k.startswith("session_")}
            base = self._reused.get(
                "base", (head, enrolling), lambda: enrol(start, self._tasks[0][:1])
            )
            last = []
            for tasks in self._tasks:
                params = base
                for taught in range(2, len(tasks) + 1):
                    params = enrol(params, tasks[:taught])
                last.append(evaluate(params, len(tasks) - 1).figures)
            return Outcome(evaluate(base, 0).figures["accuracy"], last, median(times))

    def last_session(self, draw: int, changed: Fields | None = None) -> tuple[Tree, Fields]:
        """Its parameters and figures. The method learns each session, and no earlier one is tested.

        `changed` has fields that only the incremental sessions' training reads.
        """
        tasks, params = self._tasks[draw], self._origin.params or {}
        model = self._model_with(changed) if changed else self._model
        with console.muted():
            for taught in range(2, len(tasks) + 1):
                names = [task.class_names for task in tasks[:taught]]
                *earlier, own = (task.train for task in tasks[:taught])
                params = model.learn(params, model.session(names, own, earlier))
            return params, self._evaluate(params, len(tasks) - 1).figures

    def check_folder(self) -> None:
        """Train the base session if need be, and refuse a folder that has another config."""
        _ = self._origin

    @property
    def newest_classes(self) -> int:
        return len(self._tasks[0][-1].class_names)

    def _model_with(self, changed: Fields) -> Model:
        settings = grids.read_settings(self._config, self._fields | changed)
        return self._model.with_settings(settings.following(self._origin.settings))

    @cached_property
    def _evaluate(self) -> Evaluator:
        return Evaluator(self._model, self._tasks[0])

    def _features(
        self,
        model: Model,
        session: Session,
        params: Tree,
        examples: Examples | None = None,
        *,
        augment: bool = False,
    ) -> FeatureStream:
        if examples is not None:
            return session.features(params, examples, augment=augment)
        augment &= not model.settings.backbone.frozen
        key = session.examples, model.extractor, model.head.reads, augment
        if key not in self._streams:
            self._streams[key] = list(session.features(params, augment=augment))
        return iter(self._streams[key])

    @cached_property
    def _origin(self) -> origins.Origin:
        settings = grids.read_settings(self._config, self._fields)
        if settings.backbone.frozen and not settings.train.epochs:
            return origins.untrained(settings)
        fscil_jax.run(read_config(self._config, self._fields), self._folder)
        return resolve(settings, RunFolder(self._folder), LastUsed()).origin

    @cached_property
    def _model(self) -> Model:
        return Model(self._origin.settings, self._origin.architecture)

    @cached_property
    def _tasks(self) -> list[list[Task]]:
        """For each draw. They share the base session's images and all test images."""
        cells, reused = grids.make_cells(self._config, {}, self._fields, 1, self._draws), LastUsed()
        plans = [
            make_plan(s.data, s.protocol, s.shot_seed, reused).tasks
            for s in (cell.settings for cell in cells)
        ]
        load = partial(self._model.loader.preload, cache=self._model.cache)
        base, tests = load(plans[0][0].train), [load(task.test) for task in plans[0]]
        return [
            [
                Task(task.class_names, load(task.train) if index else base, tests[index])
                for index, task in enumerate(tasks)
            ]
            for tasks in plans
        ]
