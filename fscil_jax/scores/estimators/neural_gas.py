"""Neural gas (Martinetz and Schulten 1991), in its batch form: nodes that cover a set of points."""

import numpy as np
from jaxtyping import Float, Int

Points = Float[np.ndarray, "k d"]
Nodes = Float[np.ndarray, "m d"]

_ROUNDS, _POINTS_AT_ONCE = 8, 4096


def fit(points: Points, count: int, rng: np.random.Generator) -> Nodes:
    """Each round moves a node to the points' mean, weighted by `exp(-rank / reach)`.

    A node's rank for a point is the number of nodes closer to it. The reach shrinks until only
    the closest node counts.
    """
    nodes = points[rng.permutation(len(points))[:count]]
    for reach in np.geomspace(2, 0.1, _ROUNDS):
        sums, mass = np.zeros(nodes.shape), np.zeros((len(nodes), 1))
        by_rank = np.exp(-np.arange(len(nodes)) / reach).clip(1e-20).astype(np.float32)
        for chunk in _chunks(points):
            order = squared_distances(chunk, nodes).argsort(axis=1)
            weights = np.empty(order.shape, np.float32)
            np.put_along_axis(weights, order, by_rank[None], axis=1)
            sums += weights.T @ chunk
            mass += weights.sum(axis=0)[:, None]
        nodes = (sums / mass).astype(np.float32)
    return nodes


def nearest(points: Points, nodes: Nodes) -> Int[np.ndarray, " k"]:
    return np.concatenate([squared_distances(c, nodes).argmin(axis=1) for c in _chunks(points)])


def squared_distances(points: Points, nodes: Nodes) -> Float[np.ndarray, "k m"]:
    lengths = np.square(points).sum(axis=1)[:, None] + np.square(nodes).sum(axis=1)
    return np.maximum(lengths - 2 * points @ nodes.T, 0)


def _chunks(points: Points) -> list[Points]:
    return np.array_split(points, -(-len(points) // _POINTS_AT_ONCE))
