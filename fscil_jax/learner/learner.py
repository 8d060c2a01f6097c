"""A saved session, ready to classify images and to learn more classes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from fscil_jax.config.settings import Settings
from fscil_jax.console import warn
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.images import ImageLike
from fscil_jax.data.sources.entries import canonical
from fscil_jax.data.sources.tree import images_below
from fscil_jax.errors import UserError, look_up
from fscil_jax.interface import Tree
from fscil_jax.learner import provenance
from fscil_jax.learner.explanation import (
    Explanation,
    base_sources,
    contributions,
    explained_score,
    of_class,
)
from fscil_jax.learner.model import Model
from fscil_jax.storage import lock
from fscil_jax.storage.run_folder import FORMAT, Manifest, RunFolder, SessionRecord
from fscil_jax.training import devices
from fscil_jax.training.partition import complete

Images = ImageLike | Iterable[ImageLike]


def load(run: str | os.PathLike[str], session: int | None = None) -> "Learner":
    """The learner as it was after `session`, by default the last. The data set is not needed."""
    return Learner(*restore(RunFolder(run), session))


def restore(folder: RunFolder, session: int | None) -> tuple[Model, Tree, Manifest]:
    manifest, saved = folder.read_manifest(), folder.saved_sessions()
    provenance.check(manifest, folder, needs_data=False)
    if not saved:
        raise UserError(f"{folder} has no checkpoint yet. Repeat its command to finish the run.")
    if session is None:
        session = saved[-1]
        if session + 1 < len(manifest.sessions):
            warn(
                f"{folder} is unfinished: its newest session is {session} of "
                f"{len(manifest.sessions) - 1}."
            )
    if session not in saved:
        raise UserError(
            f"{folder} has no session {session!r}. Choose from: {', '.join(map(str, saved))}."
        )
    manifest = manifest.model_copy(update={"sessions": manifest.sessions[: session + 1]})
    config = manifest.config | {
        "data": manifest.config["data"] | {"workers": None}
    }  # Another machine's.
    model = Model(Settings.of(config, needs_data=False), manifest.architecture)
    return model, complete(folder.load_session(session)), manifest


class Learner:
    """Made by `load`. Its methods take one image or many: paths, PIL images or uint8 arrays."""

    def __init__(self, model: Model, params: Tree, manifest: Manifest) -> None:
        self._model, self._params, self._manifest = model, params, manifest

    def __repr__(self) -> str:
        settings, classes = self._model.settings, len(self.class_names)
        return f"<Learner: {settings.head} on {settings.backbone.name}, {classes} classes>"

    @property
    def class_names(self) -> list[str]:
        """In the order of the scores' columns."""
        return [name for session in self._manifest.sessions for name in session.class_names]

    @property
    def params(self) -> Tree:
        """NumPy arrays under `backbone`, `batch_stats`, `method` and `head`."""
        return self._params

    def patches(self, images: Images) -> Float[np.ndarray, "B n d"]:
        """The backbone's last feature map, in reading order."""
        batches = self._model.extractor.stream(self._params, _unlabelled(images))
        found: list[Any] = [batch.patches for batch in batches]
        return np.concatenate(found or [np.empty((0, *self._model.feature_shape), np.float32)])

    def scores(self, images: Images, name: str | None = None) -> Float[np.ndarray, "B C"]:
        """The headline score, or the one of this `name` in `results.json`. Higher is better."""
        examples = _unlabelled(images)
        batches = self._model.scores(
            self._params, lambda extractor, weights: extractor.stream(weights, examples)
        )
        chosen = (look_up("score", name or self._model.head.headline, batch) for batch in batches)
        return np.concatenate([np.empty((0, len(self.class_names)), np.float32), *chosen])

    def predict(self, images: Images) -> list[str]:
        """The best class of each image."""
        names = self.class_names
        return [names[best] for best in self.scores(images).argmax(axis=1)]

    def explain(self, image: ImageLike, class_name: str | None = None) -> Explanation:
        """One image's score for a class, by default the predicted one, taken apart."""
        model, table, names = self._model, self._params["head"], self.class_names
        if len(examples := _unlabelled(image)) != 1:
            raise UserError(f"explain takes one image, not {len(examples)}.")
        score_name = explained_score(model.head, model.backbone)
        (features,) = model.extractor.stream(self._params, examples)
        (scores,) = model.scores(self._params, lambda *_: [features])
        label = int(scores[model.head.headline].argmax())
        if class_name is not None:
            label = look_up("class", canonical(class_name), {n: i for i, n in enumerate(names)})
        base = self._manifest.sessions[0].class_names
        reuses = model.head.has_primitives and label >= len(base)
        (pictures,) = model.loader.single_pass(examples, 1)
        terms = contributions(model.head, of_class(table, label), features)
        return Explanation(
            class_name=names[label],
            score_name=score_name,
            score=float(scores[score_name][0, label]),
            picture=pictures.pixels[0],
            contributions=np.asarray(terms)[0, 0],
            sources=base_sources(table, label, base) if reuses else (),
        )

    def add_classes(self, shots: Mapping[str, Images]) -> "Learner":
        """A new learner that also knows these classes, taught in one session."""
        model = self._model
        if model.method.needs_old_data:
            raise UserError(
                f"The method {model.settings.method!r} retrains on all earlier images, which a run "
                "does not keep, so it cannot add classes. Put them in the data and run it again."
            )
        devices.check_batch_sizes(model.settings.batch_sizes(base_session=False))
        listed = self._new_classes(shots)
        first = len(self.class_names)
        model.head.check_room(first + len(listed))
        items = [image for images in listed.values() for image in images]
        labels = np.repeat(
            first + np.arange(len(listed)), [len(images) for images in listed.values()]
        )
        ids = tuple(
            os.fspath(i) if isinstance(i, str | os.PathLike) else "(in memory)" for i in items
        )
        sessions = (*self._manifest.sessions, SessionRecord(class_names=tuple(listed), shots=ids))
        names = [session.class_names for session in sessions]
        examples = model.loader.preload(Examples.of(Listed(items), labels, ids), model.cache)
        params = model.learn(self._params, model.session(names, examples))
        return Learner(model, params, self._manifest.model_copy(update={"sessions": sessions}))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `load` opens. It must be new or empty."""
        folder = RunFolder(path)
        folder.check_vacant()
        folder.create()
        with lock.held(folder.path):
            folder.check_vacant()
            saved = {"extended": True, "format": FORMAT}
            folder.save_learner(self._manifest.model_copy(update=saved), self._params)

    def _new_classes(self, shots: Mapping[str, Images]) -> dict[str, list[ImageLike]]:
        if not isinstance(shots, Mapping) or not shots:
            raise UserError('add_classes needs names and their images, as in {"heron": images}.')
        known, listed = set(self.class_names), dict[str, list[ImageLike]]()
        for name, images in shots.items():
            if not isinstance(name, str) or not name.strip():
                raise UserError(f"A class's name must be text, not {name!r}.")
            if (name := canonical(name)) in known or name in listed:
                raise UserError(f"The class {name!r} is already known. Leave it out, or rename it.")
            listed[name] = _listed(images)
            if not listed[name]:
                raise UserError(f"The class {name!r} has no images.")
        return listed


def _unlabelled(images: Images) -> Examples:
    items = _listed(images)
    return Examples.of(Listed(items), [0] * len(items), [""] * len(items))


def _listed(images: Images) -> list[ImageLike]:
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        return list(images_below(Path(images)))
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if hasattr(images, "ndim"):
        array = np.asarray(images)
        single = array.ndim < 3 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
        if array.ndim == 3 and len(array) == 3 and not single:
            raise UserError(
                f"An array of shape {list(array.shape)} could be one image with its channels "
                "first. Put the channels last, or pass a list of grey images."
            )
        return [array] if single and array.dtype.kind not in "OU" else list(array)
    if not isinstance(images, Iterable) or isinstance(images, bytes | Mapping):
        raise UserError(
            f"Images are paths, PIL images or uint8 arrays, not {type(images).__name__}."
        )
    return list(images)
