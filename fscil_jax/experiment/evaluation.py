"""Testing on every test image of every class so far."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fscil_jax import metrics
from fscil_jax.backbones import Features
from fscil_jax.data.dataset import Examples
from fscil_jax.data.protocol import Task
from fscil_jax.errors import UserError
from fscil_jax.interface import Tree
from fscil_jax.learner.model import Model
from fscil_jax.training import devices
from fscil_jax.training.features import Extractor


class Evaluation(NamedTuple):
    """A session's entry of `results.json`, and a sentence if one class takes most predictions."""

    figures: metrics.Figures
    collapsed: str | None


class Evaluator:
    """Holds this host's share of each session's test images."""

    def __init__(self, model: Model, tasks: Sequence[Task]) -> None:
        self._model = model
        self._counts = [len(task.class_names) for task in tasks]
        self._names = [name for task in tasks for name in task.class_names]
        self._tests = [model.loader.preload(_own_part(each.test), model.cache) for each in tasks]

    def with_model(self, model: Model) -> "Evaluator":
        """For one that came from this one's by `with_settings`, and so finds its test features."""
        other = copy.copy(self)
        other._model = model
        return other

    def __call__(self, params: Tree, session: int) -> Evaluation:
        model, counts, tests = self._model, self._counts[: session + 1], self._tests[: session + 1]

        def read(extractor: Extractor, weights: Tree) -> Iterator[Features]:
            for test in tests:
                yield from extractor.cached(
                    weights, test, patches="patches" in model.head.reads
                ).batches(model.scoring_batch)

        choices = defaultdict(list)
        for scores in model.scores(params, read):
            for name, values in scores.items():
                if values.shape[1] != sum(counts):
                    raise UserError(
                        f"The score {name!r} has {values.shape[1]} columns for {sum(counts)} "
                        "classes. A head's enrol must keep the old classes, and add the session's."
                    )
                choices[name].append(metrics.choose(values, counts[0]))
        labels = devices.from_all_hosts(np.concatenate([test.labels for test in tests]))
        chosen = {k: devices.from_all_hosts(np.concatenate(v)) for k, v in sorted(choices.items())}
        figures = {k: metrics.session_figures(v, labels, counts) for k, v in chosen.items()}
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


def _own_part(test: Examples) -> Examples:
    """A lone host's is the same object, so that features already kept for it are found."""
    part = devices.host_slice(len(test))
    return test if part == slice(0, len(test)) else test[part]
