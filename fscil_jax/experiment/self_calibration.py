"""Calibrating a run's last session, on training images that nothing has learnt from.

Those of a novel class are the ones that were not its shots. A base class has some only if training
left them alone, and a second head must then be enrolled without them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import PIL
from jaxtyping import Bool

from fscil_jax.core.console import say
from fscil_jax.core.errors import UserError
from fscil_jax.core.seeds import generator
from fscil_jax.data.dataset import Examples
from fscil_jax.data.held_out import FEWEST
from fscil_jax.data.protocol import Task
from fscil_jax.interface import DescriptorHead, Session, Tree
from fscil_jax.learner import calibrating, learning
from fscil_jax.learner.model import Model
from fscil_jax.learner.seen import Digests, digests
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import Calibration, Manifest

_FEWEST_STAND_INS = 10
_STAND_IN_SHOTS = 40  # Half as many will do.


def of_run(
    model: Model,
    tasks: Sequence[Task],
    manifest: Manifest,
    folder: RunFolder,
    held_out: Bool[np.ndarray, " k"],
) -> Calibration | None:
    """`held_out` marks the base images that training left out."""
    if not model.settings.data.calibration_images:
        return None
    try:
        with model.extractor.temporary():
            return _Calibrator(model, tasks, manifest, folder).fit(held_out)
    except Exception as error:  # A head may need more images. That must not cost a trained run.
        say(f"This run gives probabilities only after fscil calibrate: {error}")
        return None


def shared_digests(model: Model, base: Examples) -> Digests:
    """Heads and draws have the same base images, and resizing them would be most of their work."""
    name = f"digests {PIL.__version__}"
    return model.plain.remembered(base, lambda: {"all": digests(model, base)}, name)["all"]


class _Calibrator:
    def __init__(
        self, model: Model, tasks: Sequence[Task], manifest: Manifest, folder: RunFolder
    ) -> None:
        self._model, self._tasks, self._manifest, self._folder = model, tasks, manifest, folder
        self._names = [name for task in tasks for name in task.class_names]
        self._base_classes = len(tasks[0].class_names)
        self._first_with_shots = 0 if model.settings.protocol.base_classes == 0 else 1
        self._budget = model.settings.data.calibration_images
        self._each = max(2, self._budget // len(self._names))

    def fit(self, held_out: Bool[np.ndarray, " k"]) -> Calibration:
        base = self._tasks[0].train
        if not self._first_with_shots and self._manifest.shots != "all":
            return self._with_base_images(base, base[:0])  # Every class is a novel one.
        if calibrating.has_trained_on_nothing(self._params(0), self._manifest):
            # Enrolling every image again would double the cost of such a run.
            sample = _drawn(base, self._each + max(2, self._budget // self._base_classes))
            held, enrolled = _divided(sample, self._each)
            return self._with_base_images(enrolled, self._unlike(held, enrolled))
        if held_out.any() and not calibrating.came_trained(self._manifest):
            return self._with_base_images(base[~held_out], base[held_out])
        return self._with_stand_ins()

    def _with_base_images(self, enrolled: Examples, held: Examples) -> Calibration:
        groups = [group for group in (held, self._spare(self._each)) if len(group)]
        # As many of a novel class as of a base class, since the two differ in accuracy.
        each = min([self._each, *map(_usual_count, groups)])
        scored = Examples.joined(held[:0], *(_drawn(group, each) for group in groups))
        _check_enough(scored)
        covered = [self._names[label] for label in scored.positions_by_class()]
        if not calibrating.holds(covered, self._model, self._params(0), self._manifest):
            raise UserError("too many of its classes have no image that it has not learnt from.")
        params = self._enrolled({}, 0, [enrolled, *(task.train for task in self._tasks[1:])])
        return calibrating.fit(self._model, params, scored, covered)

    def _with_stand_ins(self) -> Calibration:
        """Where every base image was trained on, the novel classes stand in for all.

        With their own few shots they would make the model too unsure of its base classes, so they
        are enrolled again with many.
        """
        model, novel = self._model, len(self._names) - self._base_classes
        if model.method.lifelong or not model.head.stands_alone:
            raise UserError("it has trained on every base image.")
        each = max(2, self._budget // max(1, novel))
        scored, shots = _divided(self._spare(each + _STAND_IN_SHOTS), each)
        classes = shots.positions_by_class()
        if (
            len(classes) < max(novel, _FEWEST_STAND_INS)
            or _usual_count(shots) < _STAND_IN_SHOTS / 2
        ):
            raise UserError("it has trained on every base image, and has too few novel ones.")
        _check_enough(scored)
        sessions = [shots[np.isin(shots.labels, task.train.labels)] for task in self._tasks[1:]]
        params = self._enrolled(self._params(0)["head"], 1, sessions)
        return calibrating.fit(model, params, scored, self._names)

    def _enrolled(self, head: Tree, first: int, sessions: Sequence[Examples]) -> Tree:
        """The last session's parameters, had the sessions from `first` on enrolled these images."""
        for index, examples in enumerate(sessions, first):
            names = [task.class_names for task in self._tasks[: index + 1]]
            session = self._with_runs_basis(learning.make_session(self._model, names, examples))
            params = learning.enrol(self._model, self._params(index) | {"head": head}, session)
            head = params["head"]
        return params

    def _with_runs_basis(self, session: Session) -> Session:
        """Another would pass every image through the backbone again, and it sees no labels."""
        head = self._model.head
        if not isinstance(head, DescriptorHead):
            return session
        return replace(session, fit_basis=lambda *_, **__: head.basis(self._params(0)["head"]))

    def _spare(self, each: int) -> Examples:
        """Up to so many images of each novel class, none a copy of one that was learnt from."""
        drawn = [
            _drawn(task.pool[~np.isin(task.pool.ids, task.train.ids)], each)
            for task in self._tasks[self._first_with_shots :]
            if task.pool
        ]
        spare, seen = Examples.joined(self._tasks[0].train[:0], *drawn), self._folder.read_seen()
        assert seen
        return spare[~np.isin(digests(self._model, spare), np.concatenate(seen))]

    def _unlike(self, examples: Examples, others: Examples) -> Examples:
        ours, theirs = (shared_digests(self._model, part) for part in (examples, others))
        return examples[~np.isin(ours, theirs)]

    def _params(self, session: int) -> Tree:
        return self._model.restored(self._folder.load_session(session))


def _drawn(examples: Examples, each: int) -> Examples:
    """Up to so many of each class, in a seeded order within it."""
    rng, groups = generator(0, "calibration"), examples.positions_by_class().values()
    return examples[np.array([at for group in groups for at in rng.permutation(group)[:each]], int)]


def _divided(examples: Examples, each: int) -> tuple[Examples, Examples]:
    """The first so many of each class, but at most half of it; and the rest."""
    first = np.zeros(len(examples), bool)
    for group in examples.positions_by_class().values():
        first[group[: min(each, len(group) // 2)]] = True
    return examples[first], examples[~first]


def _usual_count(examples: Examples) -> int:
    return int(np.median([len(group) for group in examples.positions_by_class().values()]))


def _check_enough(examples: Examples) -> None:
    if len(examples) < FEWEST:
        raise UserError(f"it has {len(examples)} images to spare, and needs {FEWEST}.")
