"""FACT (Zhou et al., CVPR 2022): virtual classes keep room in the space for those to come."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fscil_jax.backbones import Features
from fscil_jax.core.options import HeadField, Proportion
from fscil_jax.heads.prototype import with_prototypes
from fscil_jax.interface import Batch, Head, Network, Scalars, Session, Stage, Tree
from fscil_jax.methods.prototype import CosineTraining
from fscil_jax.scores.pooled import cosine

Logits = Float[Array, "B rows"]

OWNERS, NEAREST = 3, 40  # Base classes for each virtual row; virtual rows that a score uses.


class Fact(CosineTraining, Head):
    """Beside the `weights`, it has `virtual` rows, and which of them each base class `owns`."""

    default_head = "fact"
    stands_alone = False
    reads = ("pooled",)
    class_tables = ("prototypes",)
    stored_tables = ()
    head_only: ClassVar = ("blend",)

    virtual_classes: PositiveInt = 40
    """Virtual rows. The authors have one for each class to come."""
    virtual_weight: NonNegativeFloat = 0.001
    """The weight `gamma` of the three virtual losses."""
    virtual_from: Proportion = 0.0
    """The share of the training after which they begin."""
    mixing: PositiveFloat = 0.5
    """Both parameters of the beta distribution that mixes two images."""
    blend: HeadField[Proportion] = 0.1
    """The share of a score that goes through the virtual rows."""

    def initial(self, session: Session) -> Tree:
        classes, rng = session.new_classes, session.numpy_rng()
        shape = classes + self.virtual_classes, session.feature_shape[1]
        weights, virtual = jnp.split(
            jax.nn.initializers.orthogonal()(session.key, shape), [classes]
        )
        owns = rng.random((classes, self.virtual_classes)).argsort(axis=0) < OWNERS
        owns |= ~owns.any(axis=1, keepdims=True)  # A class that drew none may use any.
        return {"weights": weights, "virtual": virtual, "owns": owns, "progress": np.float32(0)}

    def stage(self, session: Session) -> Stage:
        training = session.training
        steps = max(1, training.epochs * max(1, len(session.examples) // training.batch_size))
        clock = {"method/progress": lambda params, _: params["method"]["progress"] + 1 / steps}
        trainable = "backbone", "method/weights", "method/virtual"
        carry = clock if self.virtual_from else {}
        return replace(super().stage(session), forward=self.mix, trainable=trainable, carry=carry)

    def mix(self, params: Tree, net: Network, batch: Batch) -> Batch:
        """Blend pairs of images after the second stage, or else half way through the network."""
        second = [name for name in net.layers if name.startswith("stage2")]
        layer = second[-1] if second else net.layers[len(net.layers) // 2 - 1]
        hidden, labels = (
            net(params, jnp.asarray(batch.images), until=layer),
            batch.gather(batch.labels),
        )
        keys = jax.random.split(batch.key)
        partners = jax.random.permutation(keys[0], len(labels))[batch.rows]
        share = jax.random.beta(keys[1], self.mixing, self.mixing)
        mixed = share * hidden + (1 - share) * batch.gather(hidden)[partners]
        extras = {
            "mixed": net(params, mixed, after=layer, remember=False).pooled,
            "unlike": labels[partners] != batch.labels,
        }
        return batch.replace(features=net(params, hidden, after=layer), extras=extras)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        branch, unlike = params["method"], batch.extras["unlike"]
        rows, base = jnp.vstack([branch["weights"], branch["virtual"]]), len(branch["weights"])
        real, mixed = (
            self.scale * cosine(x, rows) for x in (batch.features.pooled, batch.extras["mixed"])
        )
        own = base + jnp.where(branch["owns"][batch.labels], real[:, base:], -jnp.inf).argmax(
            axis=1
        )
        virtual, known = base + mixed[:, base:].argmax(axis=1), mixed[:, :base].argmax(axis=1)
        of_pairs = unlike / jnp.maximum(batch.gather(unlike).mean(), 1e-6)
        terms = {
            "classes": batch.cross_entropy(real[:, :base]),
            "reserved": _losses(real, own, without=batch.labels).mean(),
            "mixed_to_virtual": (of_pairs * _losses(mixed, virtual)).mean(),
            "mixed_to_known": (of_pairs * _losses(mixed, known, without=virtual)).mean(),
        }
        weight = self.virtual_weight * (branch["progress"] >= self.virtual_from)
        forward = terms["reserved"] + terms["mixed_to_virtual"] + terms["mixed_to_known"]
        return terms["classes"] + weight * forward, terms

    @property
    def headline(self) -> str:
        return "blended"

    def enrol(self, params: Tree, session: Session) -> Tree:
        head = params["head"] | {"shared": {"virtual": params["method"]["virtual"]}}
        return with_prototypes(head, params, session)

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        virtual, direct = head["shared"]["virtual"], cosine(features.pooled, head["prototypes"])
        cosines = cosine(features.pooled, virtual)
        least = jax.lax.top_k(cosines, min(NEAREST, len(virtual)))[0][:, -1:]
        through = jnp.where(cosines >= least, cosines, 0) @ cosine(virtual, head["prototypes"])
        is_class = head["is_class"][None] if "is_class" in head else None
        softmax = partial(jax.nn.softmax, where=is_class)
        blended = (1 - self.blend) * softmax(self.scale * direct) + self.blend * softmax(through)
        return {"blended": blended, "prototype": direct}


def _losses(
    logits: Logits, aims: Int[Array, " B"], without: Int[Array, " B"] | None = None
) -> Float[Array, " B"]:
    if without is not None:
        logits = jnp.where(jax.nn.one_hot(without, logits.shape[1], dtype=bool), -1e4, logits)
    return optax.softmax_cross_entropy_with_integer_labels(logits, aims)
