"""Sessions whose features are given, so that a head is tested without a backbone."""

from types import SimpleNamespace

import jax
import numpy as np

from fscil_jax.backbones import Features
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Session


def classes(count, images, *, seed=0, n=4, d=6):
    """`[count, images, n, d]` positive patches, with correlated channels."""
    rng = np.random.default_rng(seed)
    mixing = np.random.default_rng(99).normal(size=(d, d)) / d**0.5
    patches = rng.normal(size=(count, 1, n, d)) + rng.normal(size=(count, images, n, d)) @ mixing
    return np.abs(patches).astype(np.float32)


def features_of(patches, token=False):
    return Features(patches, patches[:, 0] ** 2 if token else patches.mean(axis=1))


def taught(head, *sessions, method=None, token=False, layers=()):
    """The head's branch after these sessions, each a list of its classes' `[images, n, d]`."""
    params, counts = {"head": {}, "method": method}, ()
    for groups in sessions:
        labels = np.repeat(sum(counts) + np.arange(len(groups)), list(map(len, groups)))
        counts, patches = (*counts, len(groups)), np.concatenate(list(groups))
        own = Examples.of(None, labels, [""] * len(labels))

        def features(params, examples=None, *, augment=False, own=own, patches=patches):
            examples = examples or own
            for start in range(0, len(examples), 30):
                batch = examples[start : start + 30]
                yield features_of(patches[batch.rows], token), batch.labels

        def fit_basis(params, examples, features=features, **settings):
            return head.fit_basis((each for each, _ in features(params, examples)), **settings)

        def descriptors(params, basis, examples=None, features=features):
            for each, labels in features(params, examples):
                yield np.asarray(head.describe(basis, each)), labels

        unused = dict.fromkeys(("earlier", "squared_gradients", "loader", "training"))
        session = Session(
            class_counts=counts,
            examples=own,
            features=features,
            fit_basis=fit_basis,
            descriptors=descriptors,
            backbone=SimpleNamespace(has_class_token=token),
            feature_shape=patches.shape[1:],
            layers=layers,
            key=jax.random.key(0),
            **unused,
        )
        params["head"] = jax.tree.map(np.asarray, head.enrol(params, session))
    return params["head"]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
