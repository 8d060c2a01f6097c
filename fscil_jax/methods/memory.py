"""A memory of old images: the `pixels` and `labels` under `memory` in a method's branch."""

import numpy as np
from jaxtyping import Float, Int

from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Session, Tree, tables
from fscil_jax.scores.transforms import normalise


def herded(params: Tree, session: Session, size: int) -> Tree:
    """The memory after this session: an equal share for each class, and at least one image."""
    share = max(1, size // sum(session.class_counts))
    features = np.asarray(normalise(session.pooled(params)))
    groups = session.examples.positions_by_class().values()
    chosen = np.concatenate([group[herd(features[group], share)] for group in groups])
    old = params["method"].get("memory", {})
    return stored(thinned(old, share) if old else {}, session, session.examples[chosen])


def rehearsed(branch: Tree, session: Session) -> Examples:
    """The images in the branch's memory, if it has one, and then the session's."""
    if not branch.get("memory"):
        return session.examples
    return Examples.joined(recall(branch["memory"], session), session.examples)


def forgetting(branch: Tree, kept: np.ndarray) -> Tree:
    """The branch with only the kept classes' images. A memory that is left empty goes."""
    others = dict(branch)
    memory = others.pop("memory", {})
    left = tables.of_classes(memory, kept) if memory else {}
    return others | {"memory": left} if left else others


def stored(memory: Tree, session: Session, examples: Examples) -> Tree:
    """`memory` with these examples added."""
    new = {"pixels": session.loader.keep(examples), "labels": examples.labels}
    return tables.appended(memory, new)


def recall(memory: Tree, session: Session) -> Examples:
    return session.loader.revive(memory["pixels"], memory["labels"])


def thinned(memory: Tree, share: int) -> Tree:
    """The first `share` images of each class, which herding put first for being the best."""
    labels = memory["labels"]
    place = np.arange(len(labels)) - np.searchsorted(labels, labels)
    return {name: rows[place < share] for name, rows in memory.items()}


def herd(features: Float[np.ndarray, "k d"], count: int) -> Int[np.ndarray, " count"]:
    """Up to `count` different rows, each bringing the mean of those so far closest to all rows'."""
    offsets = features - features.mean(axis=0)
    chosen: list[int] = []
    for _ in range(min(count, len(features))):
        gaps = np.linalg.norm(offsets + offsets[chosen].sum(axis=0), axis=1)
        gaps[chosen] = np.inf
        chosen.append(int(gaps.argmin()))
    return np.array(chosen)
