"""A saved session, ready to classify images and to learn more classes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from fscil_jax.backbones import Features
from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError, look_up
from fscil_jax.core.resources import ZOO
from fscil_jax.data.dataset import Examples
from fscil_jax.data.held_out import FEWEST
from fscil_jax.data.images import ImageLike
from fscil_jax.data.names import ByClass, Naming
from fscil_jax.interface import TextHead, Tree
from fscil_jax.learner import (
    calibrating,
    editing,
    exporting,
    given,
    learning,
    naming,
    provenance,
    scoring,
    seen,
)
from fscil_jax.learner.explanation import (
    Explanation,
    base_sources,
    explained_score,
    terms_of,
)
from fscil_jax.learner.given import Images
from fscil_jax.learner.model import Model
from fscil_jax.storage import lock
from fscil_jax.storage.run_folder import ZOO_PREFIX, RunFolder
from fscil_jax.storage.schemas import FORMAT, Calibration, Manifest, Seen, SessionRecord
from fscil_jax.training import devices


def load(run: str | os.PathLike[str], session: int | None = None) -> "Learner":
    """Open a run as a `Learner`. It needs neither the data nor the original devices.

    Args:
        run: A run folder, a folder that `Learner.save` wrote, or a `zoo:` name.
        session: The learner is as it was after this session, by default the last.
    """
    folder = RunFolder(run)
    return Learner(*restore(folder, session), folder.read_calibration(), folder.read_seen())


def restore(folder: RunFolder, session: int | None) -> tuple[Model, Tree, Manifest]:
    manifest, saved = folder.read_manifest(), folder.saved_sessions()
    provenance.check(manifest, folder)
    edited = provenance.edited_parts(manifest)  # Data is known by its images, and not by its code.
    if edited := [part for part in edited if not part.startswith("data source ")]:
        raise UserError(
            f"{provenance.describe_edits(edited, folder)} Restore it, or make a new run with the "
            f"new code. {provenance.IF_HARMLESS}"
        )
    if not saved:
        raise UserError(f"{folder} has no checkpoint yet. Repeat its command to finish the run.")
    if session is None:
        session = saved[-1]
        if session + 1 < len(manifest.sessions):
            raise UserError(
                f"{folder} is unfinished: its newest session is {session} of "
                f"{len(manifest.sessions) - 1}. Repeat its command to finish it, or ask for that "
                f"session: --session={session}."
            )
    if session not in saved:
        raise UserError(
            f"{folder} has no session {session!r}. Choose from: {', '.join(map(str, saved))}."
        )
    manifest = manifest.model_copy(update={"sessions": manifest.sessions[: session + 1]})
    config = manifest.config | {"data": manifest.config["data"] | {"workers": None}}  # Not theirs.
    if manifest.weights_commit:  # A branch may have moved, and its text tower with it.
        config["backbone"] = config["backbone"] | {"revision": manifest.weights_commit}
    model = Model(Settings.of(config, needs_data=False), manifest.architecture)
    return model, model.restored(folder.load_session(session)), manifest


class Learner:
    """A saved session, which classifies images and learns more classes. `load` makes one.

    Wherever a method takes `images`, that is one image or several. Each is a path, a PIL image or a
    uint8 array (`[H, W]` or `[H, W, 1, 3 or 4]`), and a folder stands for all images below it. The
    methods that teach or forget give a new learner, and leave the old one unchanged. Bad input
    raises a `UserError`.
    """

    def __init__(
        self,
        model: Model,
        params: Tree,
        manifest: Manifest,
        calibration: Calibration | None = None,
        learnt_from: Seen | None = None,
    ) -> None:
        self._model, self._params, self._manifest = model, params, manifest
        self._fitted, self._seen = calibration, learnt_from

    def __repr__(self) -> str:
        settings, classes = self._model.settings, len(self.class_names)
        return f"<Learner: {settings.head} on {settings.backbone.name}, {classes} classes>"

    @property
    def class_names(self) -> list[str]:
        """These are the classes, in the order of the scores' columns."""
        return [name for session in self._manifest.sessions for name in session.class_names]

    @property
    def params(self) -> Tree:
        """This is a dict of NumPy arrays under `backbone`, `batch_stats`, `method` and `head`."""
        return self._params

    def patches(self, images: Images) -> Float[np.ndarray, "B n d"]:
        """Give the backbone's last feature map `[B, n, d]`, in reading order."""
        batches = self._features(given.unlabelled(images))
        found: list[Any] = [batch.patches for batch in batches]
        return np.concatenate(found or [np.empty((0, *self._model.embedded_shape), np.float32)])

    def embed(self, images: Images) -> Float[np.ndarray, "B d"]:
        """Give the pooled features `[B, d]`: the mean patch, or a ViT's class token."""
        batches = self._features(given.unlabelled(images))
        found: list[Any] = [batch.pooled for batch in batches]
        width = self._model.feature_shape[1] * self._model.method.maps_side_by_side
        return np.concatenate(found or [np.empty((0, width), np.float32)])

    def scores(self, images: Images, name: str | None = None) -> Float[np.ndarray, "B C"]:
        """Give the scores `[B, C]`. Higher is better.

        `name` chooses one of those in `results.json`, such as `"pooled"`, and by default the
        headline.
        """
        if name is None:
            self._refuse_stand_in_head()
        batches = scoring.scores(self._model, self._params, given.unlabelled(images), self._score)
        chosen = (look_up("score", name or self._model.head.headline, batch) for batch in batches)
        return np.concatenate([np.empty((0, len(self.class_names)), np.float32), *chosen])

    def probabilities(self, images: Images) -> Float[np.ndarray, "B C"]:
        """Give probabilities `[B, C]`, as the softmax of the scores over `temperature`.

        It needs a calibration: the run's own, or that of `calibrate`.
        """
        temperature = self.temperature
        return softmax(self.scores(images).astype(float) / temperature, axis=1)

    @overload
    def predict(self, images: Images) -> list[str]: ...

    @overload
    def predict(self, images: Images, *, or_none: bool) -> list[str | None]: ...

    def predict(self, images: Images, *, or_none: bool = False) -> list[Any]:
        """Give the name of each image's best class.

        With `or_none`, an image whose top score is below `threshold` gets None.
        """
        least, names = self.threshold if or_none else -np.inf, self.class_names
        return [None if row.max() < least else names[row.argmax()] for row in self.scores(images)]

    @property
    def temperature(self) -> float:
        """`probabilities` divides the scores by this."""
        return self._needed_calibration().temperature

    @property
    def threshold(self) -> float:
        """Below this top score, `predict` may answer None."""
        return self._needed_calibration().threshold

    def explain(self, image: ImageLike, class_name: str | None = None) -> Explanation:
        """Take an image's score for a class apart, by default that of the predicted class."""
        self._refuse_stand_in_head()
        model, table, names = self._model, self._params["head"], self.class_names
        if len(examples := given.unlabelled(image)) != 1:
            raise UserError(f"explain takes one image, not {len(examples)}.")
        score_name = explained_score(model.head, model.backbone)
        (features,) = self._features(examples)
        scores = self._score(features)
        label = int(scores[model.head.headline].argmax())
        if class_name is not None:
            label = self._label(class_name)
        base = self._manifest.sessions[0].class_names
        reuses = model.head.has_primitives and label >= len(base)
        (pictures,) = model.loader.single_pass(examples, 1)
        return Explanation(
            class_name=names[label],
            score_name=score_name,
            score=float(scores[score_name][0, label]),
            picture=pictures.pixels[0],
            contributions=terms_of(model.head, table, label, features),
            sources=base_sources(table, label, base) if reuses else (),
            linear_primitive=model.head.linear_primitive,
        )

    def add_classes(
        self,
        shots: Mapping[str, Images],
        *,
        readable: ByClass | None = None,
        descriptions: ByClass | None = None,
    ) -> "Learner":
        """Give a learner that also knows these classes, which are taught in one session.

        A method that `needs_old_data` refuses.

        Args:
            shots: A dict from new names to images. With `[]` for images, a head that uses names
                learns the class from its name alone.
            readable: A dict from classes to their names in words, or a CSV or JSON file of them.
            descriptions: The same, with a sentence or a list of sentences about each class.
        """
        self._refuse_stand_in_head()
        model = self._model
        if model.method.needs_old_data:
            raise UserError(
                f"The method {model.settings.method!r} retrains on all earlier images, which a run "
                "does not keep, so it cannot add classes. Put them in the data and run it again."
            )
        devices.check_batch_sizes(model.settings.batch_sizes(base_session=False))
        listed = given.by_class(shots, "add_classes", needs_images=False)
        first = len(self.class_names)
        if known := [found for name in listed if (found := given.known_as(name, self._labels))]:
            raise UserError(
                f"The class {known[0]!r} is already known. Leave it out, rename it, or give it "
                "these images with add_shots (fscil add --extend)."
            )
        model.head.check_room(first + len(listed))
        if readable or descriptions:
            stated = Naming.of(readable, descriptions)
            return self._told(stated, list(listed)).add_classes(listed)
        unpictured = [name for name, images in listed.items() if not images]
        naming.check(model.settings, model.architecture, list(listed), unpictured)
        naming.check_weights(model.settings, model.architecture, self._manifest.weights_hash)
        examples = given.labelled(listed.values(), range(first, first + len(listed)))
        counts = tuple(map(len, listed.values()))
        record = SessionRecord(class_names=tuple(listed), shots=tuple(examples.ids), counts=counts)
        sessions = (*self._manifest.sessions, record)
        names = [session.class_names for session in sessions]
        examples = model.loader.preload(examples, model.cache)
        params = learning.learn(model, self._params, learning.make_session(model, names, examples))
        return self._with(params, sessions, examples)

    def add_shots(self, shots: Mapping[str, Images]) -> "Learner":
        """Give a learner in which these known classes have also learnt from these images.

        `shots` is a dict from names to images. A head that does not define `merged` refuses.
        """
        self._refuse_stand_in_head()
        model, listed = self._model, given.by_class(shots, "add_shots")
        examples = given.labelled(listed.values(), map(self._label, listed))
        naming.check_weights(model.settings, model.architecture, self._manifest.weights_hash)
        edited = self._params, self._manifest.sessions
        for label, positions in examples.positions_by_class().items():
            edited = editing.with_more_shots(model, *edited, label, examples[positions])
        return self._with(*edited, examples)

    def remove_classes(self, names: str | Iterable[str]) -> "Learner":
        """Give a learner without these classes. The backbone keeps what it learnt from them."""
        kept = np.ones(len(self.class_names), bool)
        kept[[self._label(name) for name in ([names] if isinstance(names, str) else names)]] = False
        edited = editing.keeping(self._model, self._params, self._manifest.sessions, kept)
        return self._with(*edited)

    def calibrate(self, held_out: Mapping[str, Images]) -> "Learner":
        """Give a learner whose `temperature` and `threshold` are fitted to these images.

        `held_out` is a dict from names to images. An image that it has learnt from is refused.
        """
        self._refuse_stand_in_head()
        model, names, listed = self._model, self.class_names, given.by_class(held_out, "calibrate")
        if len(names) < 2:
            raise UserError("A learner of one class has nothing to calibrate.")
        examples = given.labelled(listed.values(), map(self._label, listed))
        learnt_from = self._seen or seen.from_data(model, self._manifest)
        digests = seen.digests(model, examples)
        if len(learnt := examples[np.isin(digests, np.concatenate(learnt_from))]):
            raise UserError(
                f"{len(learnt):,} of these {len(examples):,} images are among the learner's "
                f"training images or shots, such as {learnt.ids[0]}, and would make it "
                "overconfident. Calibrate on other images."
            )
        if (distinct := len(np.unique(digests))) < FEWEST:
            raise UserError(f"calibrate needs at least {FEWEST} different images, not {distinct}.")
        covered = [names[label] for label in examples.positions_by_class()]
        if not calibrating.holds(covered, model, self._params, self._manifest):
            by_name = calibrating.by_name_alone(model, self._manifest)
            missing = [name for name in dict.fromkeys(by_name + names) if name not in covered]
            raise UserError(
                f"calibrate has no images of {len(missing)} of the {len(names)} classes, such as "
                f"{missing[0]!r}. Give it some of each class."
            )
        fitted = calibrating.fit(model, self._params, examples, covered)
        return Learner(model, self._params, self._manifest, fitted, learnt_from)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `load` opens. It must be new or empty."""
        folder = RunFolder(path)
        folder.check_vacant()
        folder.create()
        with lock.held(folder.path):
            folder.check_vacant()
            saved = {"extended": True, "format": FORMAT}
            folder.save_learner(
                self._manifest.model_copy(update=saved), self._params, self._calibration, self._seen
            )

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a `.jaxexport` or `.onnx` model, and beside it a JSON file that describes it."""
        self._refuse_stand_in_head()
        exporting.export(self._model, self._params, self.class_names, self._calibration, Path(path))

    def _features(self, examples: Examples) -> Iterator[Features]:
        return self._model.extractor.suited_to(examples).stream(self._params, examples)

    @cached_property
    def _score(self) -> scoring.Scorer:
        """It keeps the head on the devices from call to call."""
        return scoring.scorer(self._model, self._params)

    @property
    def _calibration(self) -> Calibration | None:
        """The fitted one, while it holds."""
        state = self._model, self._params, self._manifest
        if self._fitted and calibrating.holds(self._fitted.classes, *state):
            return self._fitted
        return None

    def _needed_calibration(self) -> Calibration:
        self._refuse_stand_in_head()
        if calibration := self._calibration:
            return calibration
        cause = ""
        if self._fitted and (by_name := calibrating.by_name_alone(self._model, self._manifest)):
            cause = (
                f" Its last one does not hold for a class that has only a name, as {by_name[-1]!r} "
                "has, until add_shots (fscil add --extend) gives that class an image."
            )
        elif self._fitted and self._fitted.classes:
            cause = " Its last one was fitted for other classes."
        elif self._fitted:
            cause = " An earlier release fitted one, but may have used images that it trained on."
        raise UserError(
            f"This learner has no calibration.{cause} Give it at least {FEWEST} labelled images "
            "that it has not learnt from: fscil calibrate RUN FOLDER --out NEW, or "
            "learner.calibrate. Its scores and predictions need none."
        )

    def _refuse_stand_in_head(self) -> None:
        """A shipped entry, and what is saved from it, may hold a small head in place of its own."""
        settings = self._model.settings
        own = settings.chosen_method.default_head
        if settings.head == own or not any(settings.name == entry.name for entry in ZOO.iterdir()):
            return
        entry = RunFolder(f"{ZOO_PREFIX}{settings.name}")
        if entry.read_manifest().code == self._manifest.code:
            raise UserError(
                f"{entry} holds the head {settings.head}, as {own} is too large to ship. Use the "
                f"folder that this writes: {entry.shipped_command()}"
            )

    def _label(self, name: str) -> int:
        return look_up("class", given.known_as(name, self._labels) or name, self._labels)

    @cached_property
    def _labels(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.class_names)}

    def _told(self, stated: Naming, classes: list[str]) -> "Learner":
        """With these words for some new classes in its config, where `add_shots` finds them too."""
        model = self._model
        if reason := naming.why_unused(model.settings, model.architecture):
            raise UserError(f"Readable names and descriptions would have no effect, as {reason}.")
        names = model.settings.names.updated(stated)
        naming.check_entries(names, classes, stated)
        config = self._manifest.config | {"names": names.model_dump(mode="json")}
        manifest = self._manifest.model_copy(update={"config": config})
        model = Model(model.settings.model_copy(update={"names": names}), model.architecture)
        return Learner(model, self._params, manifest, self._fitted, self._seen)

    def _with(self, params: Tree, sessions: editing.Sessions, *shots: Examples) -> "Learner":
        head = self._model.head
        if isinstance(head, TextHead) and head.strands_a_name(params["head"]):
            raise UserError(
                "A class with only a name would have no well-named class left to be weighed "
                "against. Give it images first, or remove it."
            )
        manifest = self._manifest.model_copy(update={"sessions": sessions})
        learnt_from = seen.with_shots(self._seen, self._model, *shots)
        return Learner(self._model, params, manifest, self._fitted, learnt_from)
