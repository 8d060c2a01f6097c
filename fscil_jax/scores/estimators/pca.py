"""Principal components from running sums, so that they can be updated without the old rows."""

import numpy as np
from jaxtyping import Float

from fscil_jax.core.trees import Tree


def accumulate(moments: Tree, rows: Float[np.ndarray, "k e"]) -> Tree:
    """The count, mean and scatter of these rows and those behind `moments`, which may be `{}`."""
    count, mean = moments.get("count", 0), moments.get("mean", 0)
    own_mean, total = rows.mean(axis=0, dtype=np.float64), count + len(rows)
    centred, gap = rows - own_mean, own_mean - mean
    scatter = centred.T @ centred + np.outer(gap, gap) * (count / total * len(rows))
    return {
        "count": np.int32(total),
        "mean": (mean + gap * (len(rows) / total)).astype(np.float32),
        "scatter": (moments.get("scatter", 0) + scatter).astype(np.float32),
    }


def components(moments: Tree, count: int) -> Float[np.ndarray, "e count"]:
    """As columns, the directions of most variance first."""
    _, vectors = np.linalg.eigh(moments["scatter"].astype(np.float64))
    return vectors[:, ::-1][:, :count].astype(np.float32)
