"""Testing on every test image of every class so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fscil_jax import metrics
from fscil_jax.backbones import Features
from fscil_jax.data.dataset import Examples
from fscil_jax.data.protocol import Task
from fscil_jax.interface.method import Tree
from fscil_jax.learner.model import Model
from fscil_jax.training import devices
from fscil_jax.training.features import Extractor


class Evaluator:
    """Holds this host's share of each session's test images."""

    def __init__(self, model: Model, tasks: Sequence[Task]) -> None:
        self._model = model
        self._counts = [len(task.class_names) for task in tasks]
        self._tests = [model.loader.preload(_share(each.test), model.cache) for each in tasks]

    def __call__(self, params: Tree, session: int) -> metrics.Figures:
        """The entry of `results.json` for `session`."""
        model, counts, tests = self._model, self._counts[: session + 1], self._tests[: session + 1]

        def read(extractor: Extractor, weights: Tree) -> Iterator[Features]:
            for test in tests:
                yield from extractor.cached(weights, test).batches(model.scoring_batch)

        choices = defaultdict(list)
        for scores in model.scores(params, read):
            for name, values in scores.items():
                choices[name].append(metrics.choose(values, counts[0]))
        labels = devices.from_all_hosts(np.concatenate([test.labels for test in tests]))
        figures = {
            name: metrics.session_figures(
                devices.from_all_hosts(np.concatenate(parts)), labels, counts
            )
            for name, parts in sorted(choices.items())
        }
        sizes = {"session": session, "classes": sum(counts), "test_images": len(labels)}
        return sizes | figures[model.head.headline] | {"scores": figures}


def _share(test: Examples) -> Examples:
    """A lone host's is the same object, so that features already kept for it are found."""
    share = devices.host_slice(len(test))
    return test if share == slice(0, len(test)) else test[share]
