"""ALICE (Peng et al., ECCV 2022): an angular margin above a projector, and pairs as classes."""

from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.core.options import HeadField
from fscil_jax.data.augment import augmentations
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.interface import (
    BaseOnly,
    Batch,
    Head,
    Network,
    Scalars,
    Session,
    Stage,
    Tree,
    tables,
)
from fscil_jax.scores.pooled import cosine

VIEWS = 2


class Alice(BaseOnly, PrototypeHead):
    """The `projector` and the `weights` serve only the base session."""

    default_head = "alice"
    head_only: ClassVar = ("nearest",)
    training_only: ClassVar = ("scale", "margin", "width", "shuffles")

    scale: PositiveFloat = 30.0
    """The scale of the cosine logits."""
    margin: NonNegativeFloat = 0.4
    """What is taken from the true class's cosine."""
    width: PositiveInt = 2048
    """The width of the projector."""
    shuffles: NonNegativeInt = 4
    """Mixed pairs per image. 0 leaves out the pair classes."""
    nearest: HeadField[PositiveInt] = 5
    """A base class's prototype is the mean of so many features, those nearest to its mean."""

    def initial(self, session: Session) -> Tree:
        keys, classes = jax.random.split(session.key, 3), session.new_classes
        pairs = classes * (classes - 1) // 2 if self.shuffles else 0
        projector = {
            "hidden": tables.random_table(keys[0], (self.width, session.feature_shape[1])),
            "gain": np.ones(self.width, np.float32),
            "shift": np.zeros(self.width, np.float32),
            "output": tables.random_table(keys[1], (self.width, self.width)),
        }
        return {
            "projector": projector,
            "weights": tables.random_table(keys[2], (classes + pairs, self.width)),
        }

    def finish(self, params: Tree, session: Session) -> Tree:
        return {}

    def stage(self, session: Session) -> Stage:
        def with_pairs(params: Tree, net: Network, batch: Batch) -> Batch:
            images, labels = [jnp.asarray(batch.images)], [batch.labels]
            all_images, all_labels = batch.gather(images[0]), batch.gather(batch.labels)
            (image, view), count = divmod(batch.rows, VIEWS), len(all_labels) // VIEWS
            for keys in jax.random.split(batch.key, (self.shuffles, 2)):
                partners = VIEWS * jax.random.permutation(keys[0], count)[image] + view
                share = jax.random.beta(keys[1], 20, 20, (count, 1, 1, 1))[image]
                share = jnp.where(abs(share - 0.5) > 0.1, 0.5, share)
                images.append(share * images[0] + (1 - share) * all_images[partners])
                labels.append(pair_label(batch.labels, all_labels[partners], session.new_classes))
            return batch.replace(
                features=net(params, jnp.vstack(images)), labels=jnp.hstack(labels)
            )

        augment = augmentations("colour_jitter", "greyscale")
        return replace(super().stage(session), forward=with_pairs, views=VIEWS, augment=augment)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        def standardised(x: Array) -> Array:  # Batch norm, over every device's rows.
            x = x - batch.gather(x.mean(axis=0, keepdims=True)).mean(axis=0, keepdims=True)
            variance = batch.gather(jnp.square(x).mean(axis=0, keepdims=True)).mean(
                axis=0, keepdims=True
            )
            return x * jax.lax.rsqrt(variance + 1e-5)

        projector, weights = params["method"]["projector"], params["method"]["weights"]
        hidden = standardised(batch.features.pooled @ projector["hidden"].T)
        hidden = jax.nn.relu(hidden * projector["gain"][None] + projector["shift"][None])
        cosines = cosine(standardised(hidden @ projector["output"].T), weights)
        margins = self.margin * jax.nn.one_hot(batch.labels, len(weights))
        return batch.cross_entropy(self.scale * (cosines - margins)), {}

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        """It refuses, as a base prototype is not the mean of all of its class's images."""
        return Head.merged(self, pair, counts)

    def enrol(self, params: Tree, session: Session) -> Tree:
        if session.index:
            return super().enrol(params, session)
        pooled, prototypes = session.pooled(params), []
        for rows in (pooled[group] for group in session.examples.positions_by_class().values()):
            closeness = rows @ rows.mean(axis=0) / np.linalg.norm(rows, axis=1).clip(1e-12)
            prototypes.append(rows[np.argsort(-closeness)[: self.nearest]].mean(axis=0))
        return {"prototypes": np.stack(prototypes)}


def pair_label(a: Int[Array, " B"], b: Int[Array, " B"], classes: int) -> Int[Array, " B"]:
    """Pairs are numbered on from the classes. A mix of one class with itself is that class."""
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    return jnp.where(a == b, a, classes + high * (high - 1) // 2 + low)
