"""The linear classifier that all of these methods train first, and that the baselines extend.

A layer is its `weights [C, d]` and its `bias [C]`. A method that replaces the base session's rows
keeps them as `softmax`, for runs that start from it.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fscil_jax.interface import Batch, Scalars, Session, Stage, Tree, tables

_ROWS_AT_ONCE = 256
_NO_CLASS = -1e4  # A logit whose softmax and sigmoid are exactly 0.


def linear(layer: Tree, x: Float[Array, "B d"]) -> Float[Array, "B C"]:
    return jnp.matmul(x, layer["weights"].T, precision="highest") + layer["bias"]


def first_rows(params: Tree, session: Session) -> Tree:
    """Those of the run whose base session is taken, or else random ones."""
    borrowed = params["method"].get("softmax") or params["method"].get("classifier")
    return borrowed or _random_rows(session)


def first_stage(session: Session) -> Stage:
    """The backbone and the classifier train by cross-entropy."""

    def loss(params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        logits = linear(params["method"]["classifier"], batch.features.pooled)
        right = logits.argmax(axis=1) == batch.labels
        return batch.cross_entropy(logits), {"accuracy": right.mean()}

    return Stage(
        loss=loss,
        trainable=("backbone", "method/classifier"),
        examples=session.examples,
        training=session.training,
    )


def opened(params: Tree, session: Session, layers: tuple[str, ...]) -> Tree:
    """The branch during a later session: the old `classifier`, `new` rows and the `previous` net.

    The old rows are padded beyond `old_classes`, so that sessions share a compiled program.
    """
    old = {name: _padded(rows) for name, rows in params["method"]["classifier"].items()}
    return params["method"] | {
        "classifier": old,
        "old_classes": np.int32(session.old_classes),
        "new": _random_rows(session),
        "previous": {"classifier": old, "backbone": copy_of_layers(params, layers)},
    }


def closed(branch: Tree, session: Session) -> Tree:
    """The branch after that session, with the new rows joined to the old."""
    old = {name: rows[: session.old_classes] for name, rows in branch["classifier"].items()}
    kept = {name: branch[name] for name in branch if name not in ("previous", "old_classes", "new")}
    return kept | {"classifier": tables.appended(old, branch["new"])}


def kept_rows(layer: Tree, kept: np.ndarray) -> Tree:
    """`kept` may go on past the layer's last class."""
    return {name: rows[kept[: len(rows)]] for name, rows in layer.items()}


def logits_of_all(params: Tree, batch: Batch) -> Float[Array, "B C"]:
    """During a session: the old classes' logits, then the new ones'."""
    old = linear(params["method"]["classifier"], batch.features.pooled)
    new = linear(params["method"]["new"], batch.features.pooled)
    return jnp.hstack([without_padding(params, old), new])


def columns(params: Tree, batch: Batch) -> Int[Array, " B"]:
    """Each label's place in `logits_of_all`."""
    old, rows = params["method"]["old_classes"], len(params["method"]["classifier"]["bias"])
    return jnp.where(batch.labels < old, batch.labels, batch.labels - old + rows)


def previous_pooled(params: Tree, batch: Batch) -> Float[Array, "B d"]:
    # A checkpoint drops the empty branch that a frozen backbone leaves.
    return batch.features_under(params["method"]["previous"].get("backbone", {})).pooled


def previous_logits(params: Tree, batch: Batch) -> Float[Array, "B old"]:
    logits = linear(params["method"]["previous"]["classifier"], previous_pooled(params, batch))
    return without_padding(params, logits)


def without_padding(params: Tree, logits: Float[Array, "B old"]) -> Float[Array, "B old"]:
    real = jnp.arange(logits.shape[1])[None] < params["method"]["old_classes"]
    return jnp.where(real, logits, _NO_CLASS)


def copy_of_layers(params: Tree, layers: tuple[str, ...]) -> Tree:
    return {name: params["backbone"][name] for name in layers}


def _random_rows(session: Session) -> Tree:
    weights = tables.random_table(session.key, (session.new_classes, session.feature_shape[1]))
    return {"weights": weights, "bias": np.zeros(session.new_classes, np.float32)}


def _padded(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, [(0, -len(rows) % _ROWS_AT_ONCE)] + [(0, 0)] * (rows.ndim - 1))
