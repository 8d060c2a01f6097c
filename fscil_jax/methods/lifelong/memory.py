"""The memory of old images that the rehearsing baselines share. It is part of the checkpoint."""

import numpy as np
from jaxtyping import Float, Int
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from fscil_jax.core.options import BatchSize, SessionField
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Session, Tree, tables
from fscil_jax.methods.lifelong.finetune import Finetune
from fscil_jax.scores.transforms import normalise


class Rehearsal(Finetune):
    """Trains on its memory too. `session_weight` is on the loss that holds the old knowledge."""

    memory: PositiveInt = 400
    """Images kept in memory, or TOPIC's base nodes."""
    session_batch_size: SessionField[BatchSize] = 64
    session_epochs: SessionField[NonNegativeInt] = 10
    session_weight: SessionField[NonNegativeFloat] = 0.3
    """The weight of the distillation, LUCIR's cosine term or TOPIC's anchor loss."""

    def examples(self, params: Tree, session: Session) -> Examples:
        return Examples.joined(recall(params["method"]["memory"], session), session.examples)

    def finish(self, params: Tree, session: Session) -> Tree:
        return super().finish(params, session) | self.remember(params, session)

    def keep_rows(self, branch: Tree, kept: np.ndarray) -> Tree:
        labels = branch["memory"]["labels"]
        left = {"memory": tables.of_classes(branch["memory"], kept)}
        if "nodes" in branch:  # TOPIC has one for each image.
            left["nodes"] = {name: rows[kept[labels]] for name, rows in branch["nodes"].items()}
        return super().keep_rows(branch, kept) | left

    def remember(self, params: Tree, session: Session) -> Tree:
        """An equal share of the memory for each class, and at least one image."""
        share = max(1, self.memory // sum(session.class_counts))
        features = np.asarray(normalise(session.pooled(params)))
        groups = session.examples.positions_by_class().values()
        chosen = np.concatenate([group[herd(features[group], share)] for group in groups])
        old = params["method"].get("memory", {})
        return {"memory": stored(thinned(old, share) if old else {}, session, chosen)}


def stored(memory: Tree, session: Session, positions: Int[np.ndarray, " k"]) -> Tree:
    """`memory` with these of the session's examples added."""
    examples = session.examples[positions]
    return tables.appended(
        memory, {"pixels": session.loader.keep(examples), "labels": examples.labels}
    )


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
