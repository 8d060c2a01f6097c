"""CLOM (Zou et al., NeurIPS 2022): a negative margin on the feature, a positive one above it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.interface import BaseOnly, Batch, Head, Scalars, Session, Tree, tables
from fscil_jax.scores.pooled import cosine

Pooled = Float[Array, "B d"]
Margins = tuple[float, float]  # Between two classes of average likeness, and two identical ones.


class Clom(BaseOnly, Head):
    """The second classifier sits on a `layer`: linear, batch norm and a leaky ReLU."""

    default_head = "clom"
    stands_alone = False
    reads = ("pooled",)
    class_tables = ("prototypes", "second")

    scale: PositiveFloat = 16.0
    """The scale of the logits."""
    width: int = Field(256, ge=2, le=16_384)
    """The width of the second layer."""
    margins: Margins = (-0.2, -0.5)
    """The first classifier's margins `(a, b)`: between classes of average likeness, and identical
    ones."""
    second_margins: Margins = (0.1, 0.2)
    """The second classifier's."""
    second_weight: NonNegativeFloat = 1.0
    """The weight of the second classifier's loss."""

    def initial(self, session: Session) -> Tree:
        keys, d = jax.random.split(session.key, 3), session.feature_shape[1]
        return {
            "weights": tables.random_table(keys[0], (session.new_classes, d)),
            "second_weights": tables.random_table(keys[1], (session.new_classes, self.width)),
            "layer": {
                "kernel": tables.random_table(keys[2], (d, self.width)),
                "scale": np.ones(self.width, np.float32),
                "bias": np.zeros(self.width, np.float32),
            },
        }

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        branch, pooled = params["method"], batch.features.pooled
        layer = branch["layer"] | statistics(branch["layer"], batch.gather(pooled))

        def of(x: Array, weights: Array, margins: Margins) -> Array:
            logits = cosine(x, weights) + margins_by_likeness(weights, batch.labels, *margins)
            return batch.cross_entropy(self.scale * logits)

        first = of(pooled, branch["weights"], self.margins)
        second = of(hidden(layer, pooled), branch["second_weights"], self.second_margins)
        return first + self.second_weight * second, {"first": first, "second": second}

    @property
    def headline(self) -> str:
        return "combined"

    def enrol(self, params: Tree, session: Session) -> Tree:
        head, pooled = params["head"], session.pooled(params)
        if session.index == 0:
            layer = params["method"]["layer"]
            head = {"layer": layer | statistics(layer, jnp.asarray(pooled))}
        # Class by class, as the wide layer's output for all base images might not fit in memory.
        groups = (pooled[rows] for rows in session.examples.positions_by_class().values())
        means = (
            {"prototypes": x.mean(axis=0), "second": hidden(head["layer"], x).mean(axis=0)}
            for x in groups
        )
        return tables.appended(head, tables.stacked(means))

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        first = cosine(features.pooled, head["prototypes"])
        second = cosine(hidden(head["layer"], features.pooled), head["second"])
        return {"prototype": first, "second": second, "combined": first + second}

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        return {name: tables.mean_row(pair[name], counts) for name in ("prototypes", "second")}


def margins_by_likeness(
    weights: Float[Array, "C d"], labels: Int[Array, " B"], average: float, extreme: float
) -> Float[Array, "B C"]:
    """What each wrong class's cosine gains: linear in its likeness to the true class."""
    likeness = jax.lax.stop_gradient(cosine(weights, weights))
    other = ~np.eye(len(weights), dtype=bool)
    usual = likeness.mean(where=other)
    margins = average + (extreme - average) * (likeness - usual) / (1 - usual)
    return (margins * other)[labels]


def statistics(layer: Tree, pooled: Pooled) -> Tree:
    """Batch norm's mean and variance over these images."""
    kernel = layer["kernel"]
    variance = (kernel * (jnp.cov(pooled.T, bias=True) @ kernel)).sum(axis=0)
    return {"mean": pooled.mean(axis=0) @ kernel, "variance": variance}


def hidden(layer: Tree, pooled: Pooled) -> Float[Array, "B width"]:
    standard = (pooled @ layer["kernel"] - layer["mean"]) / jnp.sqrt(layer["variance"] + 1e-5)
    return jax.nn.leaky_relu(standard * layer["scale"] + layer["bias"], 0.1)
