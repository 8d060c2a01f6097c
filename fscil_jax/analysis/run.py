"""A run folder, opened for analysis together with its data."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from fscil_jax.backbones import Features
from fscil_jax.core import console
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples
from fscil_jax.data.identity import pixel_fingerprint
from fscil_jax.data.plan import make_plan
from fscil_jax.data.protocol import Task
from fscil_jax.data.sources.opening import Data
from fscil_jax.experiment.identity import has_images_of
from fscil_jax.interface import Tree, tables
from fscil_jax.learner.learner import Learner, restore
from fscil_jax.learner.model import Model
from fscil_jax.storage.run_folder import Manifest, RunFolder
from fscil_jax.training import devices
from fscil_jax.training.features import Extractor, with_labels

Positions = Int[np.ndarray, " k"]


class Run:
    """A run as it was after `session`, by default the last that was tested.

    The checkpoint and the data are opened when a study first needs them, and each test image
    passes through the backbone once. `data` replaces the run's `data.path`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        session: int | None = None,
        data: str | os.PathLike[str] | None = None,
    ) -> None:
        self.folder, self._data = RunFolder(path), data
        self.name, self.manifest = self.folder.path.name, self.folder.read_manifest()
        if self.manifest.extended:
            raise UserError(f"{path} is a saved learner, which was never tested. Name its run.")
        if not (results := self.folder.read_results()):
            raise UserError(f"{path} has no results yet. Repeat its command to finish the run.")
        last = len(results["sessions"]) - 1
        self.session = last if session is None else session
        if self.session not in range(last + 1):
            raise UserError(f"{path} has no results of session {session}. Choose from 0 to {last}.")
        self.summary, self.sessions = results["summary"], results["sessions"][: self.session + 1]
        taught = self.manifest.sessions[: self.session + 1]
        self.class_names = [name for session in taught for name in session.class_names]
        self.base_classes = len(taught[0].class_names)

    @property
    def learner(self) -> Learner:
        return Learner(*self._restored, self.folder.read_calibration())

    @property
    def model(self) -> Model:
        return self._restored[0]

    @property
    def params(self) -> Tree:
        return self._restored[1]

    @cached_property
    def _restored(self) -> tuple[Model, Tree, Manifest]:
        return restore(self.folder, self.session)

    @property
    def novel_classes(self) -> range:
        if len(self.class_names) == self.base_classes:
            raise UserError(f"{self.name} has no novel classes.")
        return range(self.base_classes, len(self.class_names))

    # The data.

    @property
    def data(self) -> Data:
        moved = {} if self._data is None else {"path": os.fspath(self._data)}
        return self.model.settings.data.model_copy(update=moved)

    @cached_property
    def tasks(self) -> list[Task]:
        settings, data = self.model.settings, self.data
        if not (data.generated or data.location.exists()):  # Analysis downloads no data set.
            raise UserError(f"The data is not at {data.location}. Name its place with --data.")
        with console.muted():  # The run gave these warnings.
            tasks = make_plan(data, settings.protocol, settings.shot_seed).tasks
        manifest = self.manifest
        same = has_images_of(manifest, tasks)
        # A shipped base session must open with whichever copy of its data the user has.
        if not same and len(tasks) == 1 and manifest.base_pixel_hash:
            same = manifest.base_pixel_hash == pixel_fingerprint(tasks[0])
        if not same:
            raise UserError(f"{data.location} does not hold the images that {self.name} used.")
        return tasks[: self.session + 1]

    @cached_property
    def test(self) -> Examples:
        """The test images of every class so far. Positions below are among these."""
        return self.model.loader.preload(self.originals, self.model.cache)

    @cached_property
    def originals(self) -> Examples:
        """The same images, at their own sizes."""
        return Examples.joined(*(task.test for task in self.tasks))

    def sample(self, per_class: int | None = None, classes: range | None = None) -> Positions:
        """The first test images of each class."""
        return _first_of_each(self.test, per_class, classes)

    @cached_property
    def tested_labels(self) -> list[int]:
        """Of the classes that have test images."""
        return list(self.test.positions_by_class())

    def labels(self, positions: Positions) -> Positions:
        return self.test.labels[positions]

    def pictures(self, positions: Positions) -> UInt8[np.ndarray, "k H W 3"]:
        (batch,) = self.model.loader.single_pass(self.test[positions], len(positions))
        return batch.pixels

    def features(self, positions: Positions) -> Features:
        return self.model.extractor.cached(self.params, self.test)[positions]

    def apply(
        self, function: Callable[[Any, Features], Any], shared: Any, positions: Positions
    ) -> Iterator[tuple[Any, Positions]]:
        """`function(shared, features)` on the devices, a batch at a time, with its labels."""
        size, shared = self.model.scoring_batch, devices.place(shared)
        compiled = devices.data_parallel(function, size // devices.local_count())
        for start in range(0, len(positions), size):
            batch = positions[start : start + size]
            yield compiled(shared, self.features(batch)), self.labels(batch)

    def scores(self) -> Iterator[tuple[dict[str, Float[np.ndarray, "B C"]], Positions]]:
        """The head's scores of all test images, a batch at a time, with its labels."""
        size = self.model.scoring_batch

        def read(extractor: Extractor, weights: Tree) -> Iterator[Features]:
            return extractor.cached(weights, self.test).batches(size)

        for number, scores in enumerate(self.model.scores(self.params, read)):
            yield scores, self.test.labels[number * size : (number + 1) * size]

    @cached_property
    def mean_maps(self) -> Float[np.ndarray, "C n d"]:
        """Each class's mean feature map, over at most 100 of its training images."""
        train = Examples.joined(*(task.train for task in self.tasks))
        examples = train[_first_of_each(train, 100)]
        stream = with_labels(self.model.extractor.stream(self.params, examples), examples)
        means = tables.class_means(stream, lambda f: {"maps": f.patches.sum(axis=0)})
        return tables.stacked(means)["maps"]


def _first_of_each(
    examples: Examples, per_class: int | None, classes: range | None = None
) -> Positions:
    if per_class is not None and per_class < 1:
        raise UserError(f"The number of images a class must be at least 1, not {per_class}.")
    groups = examples.positions_by_class()
    if not (found := [groups[label][:per_class] for label in classes or groups if label in groups]):
        raise UserError("These classes have no test images.")
    return np.concatenate(found)
