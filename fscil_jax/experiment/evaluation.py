"""Testing on every test image of every class so far."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples
from fscil_jax.data.protocol import Task
from fscil_jax.interface import Tree
from fscil_jax.learner import scoring
from fscil_jax.learner.model import Model, Scored
from fscil_jax.scores import metrics
from fscil_jax.training import devices
from fscil_jax.training.features import PATCHES_ONCE, Extractor

Choices = dict[str, list[np.ndarray]]  # By score, those of each batch.

_NEEDING_BASE_CLASSES = "base_accuracy", "novel_accuracy", "novel_only_accuracy", "harmonic_mean"


class Evaluation(NamedTuple):
    """A session's entry of `results.json`, and a sentence if one class takes most predictions."""

    figures: metrics.Figures
    collapsed: str | None


class Evaluator:
    """Holds this host's share of each session's test images, and so finds their features again."""

    def __init__(self, model: Model, tasks: Sequence[Task], reused: LastUsed | None = None) -> None:
        def read() -> list[Examples]:
            shares = (task.test[devices.host_slice(len(task.test))] for task in tasks)
            return [model.loader.preload(share, model.cache) for share in shares]

        self._model = model
        self._counts = [len(task.class_names) for task in tasks]
        self._names = [name for task in tasks for name in task.class_names]
        listed = [(task.class_names, task.test.ids.tolist()) for task in tasks]
        alike = model.plain, model.settings.novel_data, listed
        self._tests = (reused or LastUsed()).get("tests", alike, read)

    @property
    def tests_all_at_once(self) -> bool:
        """Whether one pass should serve every session, as the patches are too large to keep."""
        model = self._model
        streams = model.features_are_fixed and "patches" in model.head.reads and not model.describes
        # Host 0 decides, since the hosts' shares differ.
        return bool(
            devices.from_primary(np.array(streams and not model.can_keep_patches(*self._tests)))
        )

    def __call__(self, params: Tree, session: int) -> Evaluation:
        model, reading = self._model, self._model.reading(params)

        def read(extractor: Extractor, weights: Tree) -> Iterator[Scored]:
            for test in self._tests[: session + 1]:
                kept = extractor.cached(weights, test, reading)
                yield from scoring.as_scored(model, kept.batches(model.scoring_batch))

        choices: Choices = defaultdict(list)
        for scores in scoring.scores(model, params, read):
            self._choose(scores, session, choices)
        return self._evaluation(choices, session)

    def all_at_once(self, by_session: Mapping[int, Tree]) -> dict[int, Evaluation]:
        """For sessions with the same features. Each batch is scored by them all, and dropped."""
        model, last = self._model, max(by_session)
        scorers = {index: scoring.scorer(model, params) for index, params in by_session.items()}
        choices: dict[int, Choices] = {session: defaultdict(list) for session in by_session}
        for taught, test in enumerate(self._tests[: last + 1]):
            for batch in model.extractor.read(by_session[last], test, PATCHES_ONCE):
                for session in (session for session in by_session if session >= taught):
                    self._choose(scorers[session](batch), session, choices[session])
        return {session: self._evaluation(made, session) for session, made in choices.items()}

    def _choose(self, scores: Tree, session: int, choices: Choices) -> None:
        classes = sum(self._counts[: session + 1])
        for name, values in scores.items():
            if values.shape[1] != classes:
                raise UserError(
                    f"The score {name!r} has {values.shape[1]} columns for {classes} "
                    "classes. A head's enrol must keep the old classes, and add the session's."
                )
            choices[name].append(metrics.choose(values, self._counts[0]))

    def _evaluation(self, choices: Choices, session: int) -> Evaluation:
        model, counts, tests = self._model, self._counts[: session + 1], self._tests[: session + 1]
        labels = devices.from_all_hosts(np.concatenate([test.labels for test in tests]))
        chosen = {k: devices.from_all_hosts(np.concatenate(v)) for k, v in sorted(choices.items())}
        figures = {k: metrics.session_figures(v, labels, counts) for k, v in chosen.items()}
        if model.settings.protocol.base_classes == 0:
            figures = {k: v | dict.fromkeys(_NEEDING_BASE_CLASSES) for k, v in figures.items()}
        sizes = {"session": session, "classes": sum(counts), "test_images": len(labels)}
        return Evaluation(
            sizes | figures[model.head.headline] | {"scores": figures},
            self._collapsed(chosen[model.head.headline][:, 0], labels),
        )

    def _collapsed(self, predicted: np.ndarray, labels: np.ndarray) -> str | None:
        favourite = np.bincount(predicted).argmax()
        given, due = np.mean(predicted == favourite), np.mean(labels == favourite)
        if given < min(0.5 + due, 1) or due == 1:
            return None
        return f"{100 * given:.0f} % of the test images get one class, {self._names[favourite]!r}."
