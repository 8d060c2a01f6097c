"""The base session that Feature Space Composition and all of its baselines start from."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fscil_jax.interface import (
    Batch,
    Head,
    Method,
    Scalars,
    Session,
    Stage,
    Tree,
    tables,
)


class Softmax(Method, Head):
    """Its first stage trains the backbone under a linear `classifier`, by cross-entropy.

    A method that then replaces those rows keeps them as `softmax`, for runs that start from it.
    """

    stands_alone = False
    lifelong = True
    reads = ("pooled",)

    def first_classifier(self, params: Tree, session: Session) -> Tree:
        borrowed = params["method"].get("softmax") or params["method"].get("classifier")
        return borrowed or random_classifier(session)

    def keep_rows(self, branch: Tree, kept: np.ndarray) -> Tree:
        rows = {name: table[kept[: len(table)]] for name, table in branch["classifier"].items()}
        centres = {name: branch[name][kept] for name in branch.keys() & {"centres", "base_centres"}}
        return branch | centres | {"classifier": rows}

    def first_stage(self, session: Session) -> Stage:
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


def linear(layer: Tree, x: Float[Array, "B d"]) -> Float[Array, "B C"]:
    return jnp.matmul(x, layer["weights"].T, precision="highest") + layer["bias"]


def random_classifier(session: Session) -> Tree:
    """Rows for the session's classes."""
    weights = tables.random_table(session.key, (session.new_classes, session.feature_shape[1]))
    return {"weights": weights, "bias": np.zeros(session.new_classes, np.float32)}


def copy_of_layers(params: Tree, layers: tuple[str, ...]) -> Tree:
    return {name: params["backbone"][name] for name in layers}
