"""Tables with one row a class."""

from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from fscil_jax.backbones import Features
from fscil_jax.core.trees import Tree
from fscil_jax.interface.session import FeatureStream

_LEAST_ROWS = 8


def class_means(stream: FeatureStream, total: Callable[[Features], Tree]) -> Iterator[Tree]:
    """Class by class, the mean over its images of whatever `total` sums over some of them."""
    pieces = (
        (label, Features(*(np.asarray(part)[labels == label] for part in features)))
        for features, labels in stream
        for label in np.unique(labels)
    )
    for _, group in groupby(pieces, key=itemgetter(0)):
        sums: Tree = {}
        images = 0
        for _, features in group:
            sums = {k: sums.get(k, 0) + v.astype(np.float64) for k, v in total(features).items()}
            images += len(features.pooled)
        yield {name: value / images for name, value in sums.items()}


def pooled_means(stream: FeatureStream) -> Float[np.ndarray, "C d"]:
    """Give each class's mean pooled feature, from the stream of `session.features`."""
    return stacked(class_means(stream, lambda f: {"mean": f.pooled.sum(axis=0)}))["mean"]


def stacked(rows: Iterator[Tree]) -> Tree:
    return jax.tree.map(lambda *values: np.stack(values).astype(np.float32), *rows)


def appended(old: Tree, new: Tree) -> Tree:
    """Give the dict `old`, with the tables in `new` extended by rows or started."""
    return old | {k: np.concatenate([old[k], v]) if k in old else v for k, v in new.items()}


def random_table(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "C ..."]:
    """Give rows that are uniform in ±1/sqrt(a row's size), as in PyTorch's linear layers."""
    bound = float(np.prod(shape[1:])) ** -0.5
    return jax.random.uniform(key, shape, minval=-bound, maxval=bound)


def padded(rows: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    """With copies of the last row up to this size. Unlike zeros, those are safe to compute with."""
    return np.take(np.asarray(rows), np.arange(size), axis, mode="clip")


def padded_size(count: int) -> int:
    """The power of two that holds so many rows, so that a program serves many counts."""
    return max(_LEAST_ROWS, 1 << (count - 1).bit_length())


def by_class(branch: Tree, classes: int) -> list[str]:
    """The names of its arrays that have so many rows. Nested dicts belong to all classes."""
    return [name for name, rows in branch.items() if getattr(rows, "shape", ())[:1] == (classes,)]


def mean_row(rows: Float[np.ndarray, "k ..."], counts: np.ndarray) -> Float[np.ndarray, "..."]:
    return np.average(rows, axis=0, weights=counts).astype(np.float32)


def of_classes(labelled: Tree, kept: np.ndarray) -> Tree:
    """The rows whose `labels` are kept, with those numbered anew. It is empty if none is."""
    stays, numbers = kept[labelled["labels"]], np.cumsum(kept, dtype=np.int32) - 1
    renumbered = labelled | {"labels": numbers[labelled["labels"]]}
    return jax.tree.map(lambda rows: rows[stays], renumbered) if stays.any() else {}
