"""TOPIC (Tao et al. 2020), from its description: its neural gas was never released.

Row i of the memory is the image closest to node i. docs/methods.md lists what we had to choose.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fscil_jax.core.options import SessionField, StoredOnly
from fscil_jax.interface import Batch, Scalars, Session, Tree, tables
from fscil_jax.methods.lifelong.baseline import Baseline
from fscil_jax.methods.lifelong.classifier import columns, logits_of_all, previous_pooled
from fscil_jax.methods.memory import stored
from fscil_jax.scores.embeddings import distance
from fscil_jax.scores.estimators import neural_gas
from fscil_jax.scores.estimators.neural_gas import Nodes, Points

_NODES_AT_ONCE = 512  # Their tables are padded, so that sessions share a compiled program.
_TINY = 1e-6


class Topic(Baseline):
    """Old rows are frozen, and an image in memory is anchored to its own earlier feature."""

    default_head = "topic"

    memory: PositiveInt = 400
    """Nodes of the base session, each of which keeps an image."""
    session_rate: SessionField[PositiveFloat] = 0.001
    session_weight: SessionField[NonNegativeFloat] = 100.0
    """The weight of the anchor loss."""
    session_min_max_weight: SessionField[NonNegativeFloat] = 0.005
    """The weight of the min-max loss."""
    session_as_released: StoredOnly[SessionField[bool]] = True
    """False trains the old rows, and anchors an image to its node."""

    def begin(self, params: Tree, session: Session) -> Tree:
        branch = super().begin(params, session)
        if session.index == 0:
            return branch
        nodes, shots = branch["nodes"], session.pooled(params)
        growth = grown(nodes["centres"], shots, session.examples.labels - session.old_classes)
        before = -len(growth["centres"]) % _NODES_AT_ONCE, 0  # No shot has these as neighbours.
        growth["centres"] = np.pad(growth["centres"], [before, (0, 0)])
        growth["neighbours"] = np.pad(growth["neighbours"], [(0, 0), before])
        rows = np.resize(np.arange(len(nodes["centres"])), len(growth["centres"]))
        share = np.float32(len(shots) / (len(shots) + len(nodes["centres"])))
        anchors = {name: table[rows] for name, table in nodes.items()}
        return branch | {"growth": growth, "anchors": anchors, "share_of_shots": share}

    @property
    def also_trained(self) -> tuple[str, ...]:
        return () if self.session_as_released else ("method/classifier",)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        """A batch mixes shots and nodes' images. Each term estimates a mean over one of the two."""
        branch, pooled = params["method"], batch.features.pooled
        is_shot, share = batch.labels >= branch["old_classes"], branch["share_of_shots"]
        of_shots, of_nodes = is_shot / share, ~is_shot / (1 - share)
        own = jax.tree.map(
            lambda rows: rows[jnp.where(is_shot, 0, batch.positions)], branch["anchors"]
        )
        logits = logits_of_all(params, batch)
        if self.session_as_released:
            old, new = jnp.split(logits, [len(branch["classifier"]["bias"])], axis=1)
            logits = jnp.hstack([jax.lax.stop_gradient(old), new])
            moved = relative_anchor(pooled, previous_pooled(params, batch), own["variances"])
        else:
            moved = anchor(pooled, own["centres"], own["variances"])
        new_class = jnp.maximum(batch.labels - branch["old_classes"], 0)
        losses = {
            "classification": of_shots
            * optax.softmax_cross_entropy_with_integer_labels(logits, columns(params, batch)),
            "anchor": of_nodes * moved,
            "min_max": of_shots * min_max(pooled, new_class, **branch["growth"]),
        }
        terms = {name: values.mean() for name, values in losses.items()}
        added = (
            self.session_weight * terms["anchor"] + self.session_min_max_weight * terms["min_max"]
        )
        return terms["classification"] + added, terms

    def finish(self, params: Tree, session: Session) -> Tree:
        passing = ("growth", "anchors", "share_of_shots")
        return {k: v for k, v in super().finish(params, session).items() if k not in passing}

    def remember(self, params: Tree, session: Session) -> Tree:
        points = session.pooled(params)
        if session.index == 0:
            centres = neural_gas.fit(points, self.memory, session.numpy_rng())
            owners = neural_gas.nearest(points, centres)
        else:
            owners = session.examples.labels - session.old_classes
            centres = _means(points, owners)
        nodes, images = described(centres, points, owners)
        return {
            "nodes": tables.appended(params["method"].get("nodes", {}), nodes),
            "memory": stored(params["method"].get("memory", {}), session, session.examples[images]),
        }

    def keep_rows(self, branch: Tree, kept: np.ndarray) -> Tree:
        stays = kept[branch["memory"]["labels"]]
        nodes = {name: rows[stays] for name, rows in branch["nodes"].items()}
        return super().keep_rows(branch, kept) | {"nodes": nodes}


def described(
    centres: Nodes, points: Points, owners: Int[np.ndarray, " k"]
) -> tuple[Tree, Int[np.ndarray, " m"]]:
    """The nodes that own points, with their variances; and each one's closest point."""
    squares, groups = (
        np.square(points - centres[owners]),
        {n: np.flatnonzero(owners == n) for n in np.unique(owners)},
    )
    # One more point, as spread out as the whole set, keeps a lone point's variance above zero.
    prior = max(float(points.var(axis=0).mean()), 1e-2 * float(np.square(points).mean()), 1e-6)
    variances = [(squares[g].sum(axis=0) + prior) / (len(g) + 1) for g in groups.values()]
    closest = [g[squares[g].sum(axis=1).argmin()] for g in groups.values()]
    return {"centres": centres[list(groups)], "variances": np.stack(variances)}, np.array(closest)


def grown(old: Nodes, shots: Points, labels: Int[np.ndarray, " k"]) -> Tree:
    """One more node a class, joined to the other node that is closest to each of its shots."""
    centres = np.concatenate([old, _means(shots, labels)])
    gaps = neural_gas.squared_distances(shots, centres)
    gaps[np.arange(len(shots)), len(old) + labels] = np.inf
    neighbours = np.zeros((len(centres) - len(old), len(centres)), bool)
    neighbours[labels, gaps.argmin(axis=1)] = True
    reach = np.sqrt(neural_gas.squared_distances(centres, centres).max())
    return {"centres": centres, "neighbours": neighbours, "reach": reach}


def anchor(
    pooled: Float[Array, "B d"], centres: Float[Array, "B d"], variances: Float[Array, "B d"]
) -> Float[Array, " B"]:
    return (jnp.square(pooled - centres) / variances).mean(axis=1)


def relative_anchor(
    now: Float[Array, "B d"], then: Float[Array, "B d"], variances: Float[Array, "B d"]
) -> Float[Array, " B"]:
    """In units of the earlier feature's length, and with channel weights that average 1.

    The release classifies unit features. Ours have a length, which shrinks unless it is held.
    """
    length = jnp.linalg.norm(then, axis=1, keepdims=True) + _TINY
    moved = anchor(now / length, then / length, variances) * now.shape[1]
    return moved / (1 / variances).mean(axis=1)


def min_max(
    pooled: Float[Array, "B d"],
    new_class: Int[Array, " B"],
    centres: Float[Array, "m d"],
    neighbours: Bool[Array, "new m"],
    reach: Float[Array, ""],
) -> Float[Array, " B"]:
    """The distance to a shot's own node, plus how far within `reach` that node's neighbours are."""
    distances, own = distance(pooled, centres), len(centres) - len(neighbours) + new_class
    too_close = (neighbours[new_class] * jax.nn.relu(reach - distances)).sum(axis=1)
    return distances[jnp.arange(len(pooled)), own] + too_close


def _means(points: Points, owners: Int[np.ndarray, " k"]) -> Nodes:
    return np.stack([points[owners == node].mean(axis=0) for node in np.unique(owners)])
