"""Scoring images with a head, by one program for any number of classes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Float

from fscil_jax.backbones import Features
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Network, Tree, tables
from fscil_jax.learner import padding
from fscil_jax.learner.model import SCORED_PER_DEVICE, Model, Scored, head_scores
from fscil_jax.training import devices, partition
from fscil_jax.training.features import Extractor

Scores = dict[str, Float[np.ndarray, "B C"]]
Scorer = Callable[..., Scores]
Read = Callable[[Extractor, Tree], Iterable[Scored]]


def scorer(model: Model, params: Tree) -> Scorer:
    """`score(features, **others)`. The head's `other_backbones` default to the same features."""
    names = tuple(model.head.other_backbones(params))

    placed: dict[Any, tuple[Tree, int | None]] = {}

    def score(features: Scored, **others: Features) -> Scores:
        rows = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((SCORED_PER_DEVICE, *x.shape[1:]), np.float32), features
        )
        if rows not in placed:
            placed[rows] = _placed(model, params["head"], rows, names)
        branch, classes = placed[rows]
        found = model.compiled_scores(branch, (features, dict.fromkeys(names, features) | others))
        return {name: values[:, :classes] for name, values in found.items()}

    return score


def scores(
    model: Model, params: Tree, read: Examples | Read, score: Scorer | None = None
) -> Iterator[Scores]:
    """Batch by batch, of these images or of the features that `read(extractor, params)` gives."""

    def features(extractor: Extractor, weights: Tree) -> Iterator[Scored]:
        if not isinstance(read, Examples):
            return iter(read(extractor, weights))
        if extractor.disk:
            return as_scored(model, extractor.read(weights, read, model.reading(params)))
        return extractor.suited_to(read).stream(weights, read)

    score = score or scorer(model, params)
    others = {
        name: features(model.extractor.sibling(name), params | {"backbone": weights})
        for name, weights in model.head.other_backbones(params).items()
        if not model.settings.backbone.frozen  # Then they are all the same network.
    }
    for batch in features(model.extractor, params):
        yield score(batch, **{name: next(stream) for name, stream in others.items()})


def as_scored(model: Model, batches: Iterator[Features]) -> Iterator[Scored]:
    """From what `model.reading` leaves of the features."""
    return (batch.patches[:, 0] for batch in batches) if model.describes else batches


def class_count(model: Model, params: Tree) -> int:
    """How many columns the head's scores have, found without computing any."""

    def of_a_blank(params: Tree) -> Tree:
        blank = jnp.zeros((1, model.summary.image_size, model.summary.image_size, 3))
        if model.method.has_own_embed:
            features = model.method.embed(params, Network(model.backbone, model.summary), blank)
        else:  # Tracing the backbone again would be most of the cost.
            features = jax.tree.map(jnp.zeros_like, model.summary.features)
        others = dict.fromkeys(model.head.other_backbones(params), features)
        return model.head.scores(params["head"], features, **others)

    return jax.eval_shape(of_a_blank, params)[model.head.headline].shape[1]


def _placed(
    model: Model, branch: Tree, features: Any, others: tuple[str, ...]
) -> tuple[Tree, int | None]:
    """The branch for the devices, and its number of classes if its tables are padded."""
    head = model.head

    def rows_for(classes: int) -> int:
        return model.classes if classes <= model.classes else tables.padded_size(classes)

    def traced(branch: Tree, features: Any) -> Tree:
        return head_scores(head, branch, features, dict.fromkeys(others, features))

    if not head.class_tables:
        branch, found = padding.if_harmless(traced, branch, features, rows_for)
        return devices.place(branch), found
    own, shared = partition.split(branch, head.class_tables)
    classes = next(iter(own.values())).shape[head.class_axis]
    rows, axis = rows_for(classes), head.class_axis
    shared["is_class"] = np.arange(rows) < classes
    # A table that serves only explanations can be most of the head. Its shape is enough.
    blanks = {
        path: np.broadcast_to(table.flat[0], (*table.shape[:axis], rows, *table.shape[axis + 1 :]))
        for path, table in jax.tree.map(np.asarray, own).items()
    }
    read = _read_by(lambda x, f: traced(unflatten_dict(x, sep="/"), f), shared | blanks, features)
    longer = {path: tables.padded(own[path], rows, axis) for path in read & own.keys()}
    return unflatten_dict(blanks | devices.place(shared | longer), sep="/"), classes


def _read_by(function: Callable[[Tree, Scored], Tree], leaves: Tree, features: Scored) -> set[str]:
    """The paths of the leaves whose values the function uses."""
    program = jax.make_jaxpr(function)(leaves, features).jaxpr
    used = {id(value) for step in program.eqns for value in step.invars}
    paths = (path[0].key for path, _ in jax.tree.leaves_with_path(leaves))
    return {path for path, value in zip(paths, program.invars, strict=False) if id(value) in used}
