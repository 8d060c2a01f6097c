"""CKA against other set scores on one backbone: the Comp-FSCIL paper's Table 1."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Array

from fscil_jax.analysis.run import RunLike, one_run
from fscil_jax.analysis.tables import Table, percent
from fscil_jax.backbones import Features
from fscil_jax.core.console import progress
from fscil_jax.scores import sets
from fscil_jax.scores.composition import composition_score
from fscil_jax.scores.transforms import power_transform
from fscil_jax.training import devices

Score = Callable[[Array, Array], Array]


def compare_set_scores(run: RunLike, per_class: int | None = 20, power: float = 0.8) -> Table:
    """Measure the accuracy and time of seven set scores on this run's backbone.

    This is Table 1 of Comp-FSCIL. Nothing is trained: a class's set is its mean feature map.

    Args:
        run: A run of any method.
        per_class: How many test images of each class to use, or None for all.
        power: That of the power transform, in the last row.
    """

    run = one_run(run)

    def power_cka(patches: Array, maps: Array) -> Array:
        return composition_score(patches, power_transform(maps, power), power)

    scores: dict[str, Score] = {
        "pooled cosine": sets.pooled_match,
        "all-match": sets.all_match,
        "max-match": sets.max_match,
        "FRN": sets.frn,
        "DeepEMD": sets.deep_emd,
        "CKA": composition_score,
        "power CKA": power_cka,
    }
    positions, rows = run.sample(per_class), []
    size = run.model.scoring_batch
    # The first batch waits for compiling and is not timed, and the last is padded to a whole one.
    warmed = np.concatenate([np.resize(positions, size), positions])
    padded = -(-len(positions) // size) * size
    with progress("Comparing scores", len(scores), unit="score") as bar:
        for name, score in scores.items():
            batches = run.apply(partial(_best, score), run.mean_maps, warmed)
            next(batches)
            began = time.perf_counter()
            accuracy = percent(best == labels for best, labels in batches)
            rows.append([name, accuracy, 1e5 * (time.perf_counter() - began) / padded])
            bar.update()
    return Table(
        title=f"Set scores on the backbone of {run.name}",
        note=f"On {len(positions):,} images and {len(run.class_names)} classes, with no training: "
        f"a class is its mean feature map. The power is {power}. DeepEMD is solved by Sinkhorn's "
        f"method. Times leave out the backbone, and are of {devices.describe()}.",
        columns=["score", "accuracy (%)", "ms for 100 images"],
        rows=rows,
        chart="bars",
    )


def _best(score: Score, maps: Array, features: Features) -> Array:
    return score(features.patches, maps).argmax(axis=1)
