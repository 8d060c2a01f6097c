"""A plug-in for trying what the leading methods add to base training, on top of `comp_plus`.

    fscil sweep --plugin benchmarks/ingredients.py --config=cifar_cpu:method=ingredients \\
        ingredients.pair_weight=0,1 --draws=5 --config.train.epochs=60 \\
        --config.protocol.validation --config.protocol.way=3

With its defaults it is `comp_plus`. Stronger augmentation needs no code: sweep `view.transforms`.
"""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat, PositiveInt

from fscil_jax.backbones import Images
from fscil_jax.interface import Scalars, Tree
from fscil_jax.methods import savc
from fscil_jax.methods.alice import pair_label
from fscil_jax.methods.comp.plus import CompPlus
from fscil_jax.plugins import (
    Batch,
    Network,
    Session,
    Stage,
    cosine,
    random_table,
    register,
)

PAIR_SCALE, KEY_SIZE, KEY_MOMENTUM = 16.0, 32, 0.995


class Ingredients(CompPlus):
    default_head = "ingredients"

    pair_weight: NonNegativeFloat = 0.0
    """The weight of a loss in which the mean of two images belongs to a class of that pair."""
    contrast_weight: NonNegativeFloat = 0.0
    """The weight of SAVC's contrast with a momentum encoder, between two views under
    `view.transforms`. Its small crops are left out."""
    queue: PositiveInt = 8192
    """Keys that are kept."""

    def initial(self, session: Session) -> Tree:
        branch, d = super().initial(session), session.feature_shape[1]
        keys = jax.random.split(jax.random.fold_in(session.key, 1), 4)
        if self.pair_weight:
            branch["pairs"] = random_table(keys[0], (math.comb(session.new_classes + 1, 2), d))
        if self.contrast_weight:
            branch |= savc.projector_and_queue(keys[1:], d, KEY_SIZE, self.queue)
        return branch

    def begin(self, params: Tree, session: Session) -> Tree:
        branch = super().begin(params, session)
        return savc.with_teacher(params, branch) if "projector" in branch else branch

    def finish(self, params: Tree, session: Session) -> Tree:
        return {}

    def stage(self, session: Session) -> Stage:
        def enqueue(params: Tree, batch: Batch) -> Tree:
            newest = {"keys": batch.extras["keys"], "labels": batch.labels}
            return {
                name: jnp.concatenate([batch.gather(newest[name]), kept])[: self.queue]
                for name, kept in params["method"]["queue"].items()
            }

        forward = partial(self._forward, session.new_classes)
        stage = replace(super().stage(session), forward=forward)
        if self.pair_weight:
            stage = replace(stage, trainable=(*stage.trainable, "method/pairs"))
        if self.contrast_weight:
            carry: Tree = {
                "method/teacher": partial(savc.follow, KEY_MOMENTUM),
                "method/queue": enqueue,
            }
            trainable = *stage.trainable, "method/projector"
            stage = replace(stage, trainable=trainable, views=2, carry=carry)
        return stage

    def _forward(self, classes: int, params: Tree, net: Network, batch: Batch) -> Batch:
        views, images, extras = 1 + bool(self.contrast_weight), jnp.asarray(batch.images), {}
        labels, plain = batch.labels[::views], images[::views]
        turn = jax.vmap(jax.random.bernoulli)(batch.row_keys[::views]) & self.half_turn

        def turned(some: Images) -> Images:
            return jnp.where(turn[:, None, None, None], some[:, ::-1, ::-1], some)

        if self.pair_weight:  # A batch is shuffled, so neighbours are random partners.
            pairs = (plain[::2] + plain[1::2]) / 2
            extras["mixed"] = net(params, pairs, remember=False).pooled
            of_pairs = pair_label(labels[::2], labels[1::2], classes)
            extras["pair_labels"] = jnp.hstack([labels, of_pairs])
        if self.contrast_weight:
            teacher = params["method"]["teacher"]
            weights = params | {"backbone": teacher["backbone"]}
            by_teacher = net(weights, turned(images[1::2]), remember=False)
            extras["keys"] = savc.projected(teacher["projector"], by_teacher)
        features = net(params, turned(plain))
        return batch.replace(features=features, labels=labels + classes * turn, extras=extras)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        (loss, terms), branch, extras = super().loss(params, batch), params["method"], batch.extras
        if self.pair_weight:
            # Real images are scored too, so that the pairs' classes take up room between theirs.
            pooled = jnp.vstack([batch.features.pooled, extras["mixed"]])
            logits = PAIR_SCALE * cosine(pooled, branch["pairs"])
            terms["pairs"] = batch.cross_entropy(logits, extras["pair_labels"])
            loss += self.pair_weight * terms["pairs"]
        if self.contrast_weight:
            queries = savc.projected(branch["projector"], batch.features)
            terms["contrast"] = savc.contrast(
                queries, extras["keys"], batch.labels, branch["queue"]
            )
            loss += self.contrast_weight * terms["contrast"]
        return loss, terms


register("ingredients", Ingredients)
