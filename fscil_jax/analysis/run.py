"""A run folder, opened for analysis together with its data."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Float, Int, UInt8

from fscil_jax.backbones import Features
from fscil_jax.config.settings import Common
from fscil_jax.core import console
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Affects, Options, affects
from fscil_jax.data.dataset import Examples
from fscil_jax.data.identity import pixel_fingerprint
from fscil_jax.data.protocol import Task
from fscil_jax.data.sources.opening import Data
from fscil_jax.experiment.identity import has_images_of
from fscil_jax.interface import Tree, tables
from fscil_jax.learner import scoring
from fscil_jax.learner.learner import Learner, restore
from fscil_jax.learner.model import Model
from fscil_jax.scores import metrics
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import Manifest
from fscil_jax.training import devices
from fscil_jax.training.features import Extractor, with_labels

Positions = Int[np.ndarray, " k"]

_TRAINED = "train", "backbone", "view", "calibration"  # As the base session's run had them.


class Run:
    """A run folder, opened for analysis.

    The checkpoint and the data are opened when a study first needs them, and each test image
    passes through the backbone once.

    Args:
        path: The run's folder.
        session: The run is opened as it was after this session, by default the last one tested.
        data: Where the data is now, if it has moved. It must hold the images that the run used.

    Attributes:
        name: What tables and figures call the run. It starts as the folder's name.
        class_names: The classes so far, in the order of the scores.
        base_classes: How many of those the base session taught.
        sessions: Each session's figures, as `results.json` has them.
        summary: The figures of all those sessions together.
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
        if self.session < last:
            self.summary |= metrics.summarise(self.sessions)
        taught = self.manifest.sessions[: self.session + 1]
        self.class_names = [name for session in taught for name in session.class_names]
        has_base = self.manifest.config["protocol"].get("base_classes") != 0
        self.base_classes = len(taught[0].class_names) if has_base else 0

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields and code that decide its result. A plug-in need not be loaded for this."""
        trained = self.manifest.base_config or self.manifest.config
        config = self.manifest.config | {name: trained.get(name, {}) for name in _TRAINED}
        common = Common.model_validate({k: config[k] for k in Common.model_fields if k in config})
        fields = flatten_dict(config | common.model_dump(mode="json"), sep=".")
        fields = {name: value for name, value in fields.items() if name not in _incidental()}
        if self.manifest.weights_hash:
            fields["backbone.weights_hash"] = self.manifest.weights_hash
        return fields | {f"code of the {k}": code for k, code in self.manifest.plugins.items()}

    @property
    def parts(self) -> tuple[str, str]:
        """The names of its method and its head."""
        return self.fields["method"], self.fields["head"]

    @property
    def training(self) -> dict[str, Any]:
        """Those of the `fields` that say how it was trained, and not on what."""
        prefixes = *(f"{section}." for section in (*_TRAINED, *self.parts)), "code of "
        return {name: value for name, value in self.fields.items() if name.startswith(prefixes)}

    @property
    def learner(self) -> Learner:
        """The learner that `fscil_jax.load` gives for this session."""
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
        if not self.base_classes:
            raise UserError(f"{self.name} has no base classes to set novel ones against.")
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
            tasks = settings.model_copy(update={"data": data}).plan().tasks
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
        """The test images of every class so far. Positions count among these."""
        return self.model.loader.preload(self.originals, self.model.cache)

    @cached_property
    def originals(self) -> Examples:
        """The same images, at their own sizes."""
        return Examples.joined(*(task.test for task in self.tasks))

    def sample(self, per_class: int | None = None, classes: range | None = None) -> Positions:
        """Give the positions of each class's first test images.

        Args:
            per_class: How many to take of each. By default all are taken.
            classes: The labels to take them from, by default all.
        """
        return _first_of_each(self.test, per_class, classes)

    @cached_property
    def tested_labels(self) -> list[int]:
        """The labels of the classes that have test images."""
        return list(self.test.positions_by_class())

    def labels(self, positions: Positions) -> Positions:
        """Give these test images' labels, which index `class_names`."""
        return self.test.labels[positions]

    def pictures(self, positions: Positions) -> UInt8[np.ndarray, "k H W 3"]:
        """Give these test images as the backbone saw them."""
        (batch,) = self.model.loader.single_pass(self.test[positions], len(positions))
        return batch.pixels

    def features(self, positions: Positions) -> Features:
        """Give these test images' `patches` and `pooled` features, as the head sees them."""
        return self.model.extractor.cached(self.params, self.test)[positions]

    def apply(
        self, function: Callable[[Any, Features], Any], shared: Any, positions: Positions
    ) -> Iterator[tuple[Any, Positions]]:
        """Yield `function(shared, features)` from the devices, with each batch's labels."""
        size, shared = self.model.scoring_batch, devices.place(shared)
        compiled = devices.data_parallel(function, size // devices.local_count())
        for start in range(0, len(positions), size):
            batch = positions[start : start + size]
            yield compiled(shared, self.features(batch)), self.labels(batch)

    def scores(self) -> Iterator[tuple[dict[str, Float[np.ndarray, "B C"]], Positions]]:
        """Yield the head's scores of all test images, with each batch's labels."""
        size = self.model.scoring_batch

        def read(extractor: Extractor, weights: Tree) -> Iterator[Features]:
            return extractor.cached(weights, self.test).batches(size)

        for number, scores in enumerate(scoring.scores(self.model, self.params, read)):
            yield scores, self.test.labels[number * size : (number + 1) * size]

    @cached_property
    def mean_maps(self) -> Float[np.ndarray, "C n d"]:
        """Each class's mean feature map, over at most 100 of its training images."""
        train = Examples.joined(*(task.train for task in self.tasks))
        examples = train[_first_of_each(train, 100)]
        stream = with_labels(self.model.extractor.stream(self.params, examples), examples)
        means = tables.class_means(stream, lambda f: {"maps": f.patches.sum(axis=0)})
        return tables.stacked(means)["maps"]


RunLike = Run | str | os.PathLike[str]


def runs_in(given: Iterable[RunLike], *, finished: bool = False, **opening: Any) -> list[Run]:
    """These runs, and the finished ones in these folders, opened as `Run` takes them."""
    runs = []
    for path in given:
        if isinstance(path, Run):
            runs.append(path)
        elif not (folder := RunFolder(path)).holds_run:
            runs += _cells(folder, opening)
        elif finished and not folder.finished_results():
            raise UserError(f"{folder} has not been tested on every session, so it has no row.")
        else:
            runs.append(Run(path, **opening))
    if not runs:
        raise UserError("Name at least one finished run, or a sweep that has one.")
    return _named_apart(runs)


def one_run(given: RunLike, **opening: Any) -> Run:
    """For a study of one run. A sweep stands for its first."""
    first, *others = runs_in([given], **opening)
    if others:
        console.warn(f"{given} holds {1 + len(others)} runs. This is of the first, {first.name}.")
    return first


def _cells(folder: RunFolder, opening: dict[str, Any]) -> Iterator[Run]:
    if not (cells := folder.runs_within(depth=2)):  # The second level: sweeps among other runs.
        raise UserError(f"{folder} is neither a run folder nor a sweep's.")
    for cell in sorted(cells, key=_by_numbers):
        if cell.finished_results():
            yield Run(cell.path, **opening)
        else:
            console.warn(f"{cell} has not been tested on every session, and is left out.")


def _by_numbers(folder: RunFolder) -> list[str | float]:
    """So that shot=2 comes before shot=10."""
    parts = re.split(r"(?<==)(-?\d+(?:\.\d+)?(?:e-?\d+)?)", str(folder))
    return [float(part) if number % 2 else part for number, part in enumerate(parts)]


def _named_apart(runs: list[Run]) -> list[Run]:
    names = Counter(run.name for run in runs)
    for run in runs:
        if names[run.name] > 1:
            run.name = f"{run.folder.path.parent.name}/{run.name}"
    names = Counter(run.name for run in runs)
    for number, run in enumerate(runs, start=1):
        if names[run.name] > 1:
            run.name += f" ({number})"
    return runs


@cache
def _incidental() -> set[str]:
    """The common sections' fields that change no result."""
    return {
        f"{name}.{field}"
        for name, section in Common.model_validate({})
        if isinstance(section, Options)
        for field, _ in section
        if affects(type(section), field) is Affects.NOTHING
    }


def _first_of_each(
    examples: Examples, per_class: int | None, classes: range | None = None
) -> Positions:
    if per_class is not None and per_class < 1:
        raise UserError(f"The number of images a class must be at least 1, not {per_class}.")
    groups = examples.positions_by_class()
    if not (found := [groups[label][:per_class] for label in classes or groups if label in groups]):
        raise UserError("These classes have no test images.")
    return np.concatenate(found)
