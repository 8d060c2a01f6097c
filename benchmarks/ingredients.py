"""A plug-in for trying what the leading methods add to base training, on top of `comp_plus`.

    fscil sweep --plugin benchmarks/ingredients.py --config=cifar_cpu:method=ingredients \\
        ingredients.turns=1,2 --draws=5 --config.train.epochs=60 \\
        --config.protocol.validation --config.protocol.way=3

With its defaults it is `comp_plus`. Stronger augmentation needs no code: sweep `view.transforms`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt

from fscil_jax.backbones import Images
from fscil_jax.heads.whitened import CompPlusHead
from fscil_jax.interface import Scalars, Tree
from fscil_jax.methods import savc
from fscil_jax.methods.alice import pair_label
from fscil_jax.methods.comp.plus import CompPlus
from fscil_jax.plugins import (
    Batch,
    Features,
    Network,
    Session,
    Stage,
    cosine,
    random_table,
    register,
)

PAIR_SCALE, KEY_SIZE, KEY_MOMENTUM = 16.0, 32, 0.995


class Ingredients(CompPlus):
    """An image's features have each turn's channels side by side, and each turn has a head."""

    default_head = "ingredients"
    stands_alone = False
    embeds_with = ()
    explained = None  # type: ignore[assignment]
    has_primitives = False

    turns: Annotated[Literal[1, 2], BeforeValidator(int)] = 1
    """With 2, half of the training images get a half turn, which makes a class of its own."""
    pair_weight: NonNegativeFloat = 0.0
    """The weight of a loss in which the mean of two images belongs to a class of that pair."""
    contrast_weight: NonNegativeFloat = 0.0
    """The weight of SAVC's contrast with a momentum encoder, between two views under
    `view.transforms`. Its small crops are left out."""
    queue: PositiveInt = 8192
    """Keys that are kept."""

    def initial(self, session: Session) -> Tree:
        classes, d = self.turns * session.new_classes, session.feature_shape[1]
        branch = super().initial(replace(session, class_counts=(classes,)))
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
        turn = jax.vmap(lambda key: jax.random.randint(key, (), 0, self.turns))(
            batch.row_keys[::views]
        )

        def turned(some: Images) -> Images:
            return jnp.stack(self._turns_of(some))[turn, np.arange(len(some))]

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

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        each = [net(params, some) for some in self._turns_of(images)]
        # A half turn reverses the patches' order. Undoing it keeps each at its place in the image.
        patches = [each[0].patches, *(turned.patches[:, ::-1] for turned in each[1:])]
        return Features(jnp.dstack(patches), jnp.hstack([features.pooled for features in each]))

    def enrol(self, params: Tree, session: Session) -> Tree:
        def of_turn(turn: int, *arguments: Any, **keywords: Any) -> Iterator[Any]:
            stream = session.features(*arguments, **keywords)
            return ((self._of_turn(features, turn), labels) for features, labels in stream)

        return {
            f"turn_{turn}": self._head.enrol(
                params | {"head": params["head"].get(f"turn_{turn}", {})},
                replace(session, features=partial(of_turn, turn)),
            )
            for turn in range(self.turns)
        }

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        each = [
            self._head.scores(head[f"turn_{turn}"], self._of_turn(features, turn))["whitened"]
            for turn in range(self.turns)
        ]
        return {"whitened": jnp.stack(each).mean(axis=0), "upright": each[0]}

    @property
    def _head(self) -> CompPlusHead:
        return CompPlusHead(**{name: getattr(self, name) for name in CompPlusHead.model_fields})

    def _turns_of(self, images: Images) -> list[Images]:
        return [images, images[:, ::-1, ::-1]][: self.turns]

    def _of_turn(self, features: Features, turn: int) -> Features:
        d = features.pooled.shape[1] // self.turns
        return Features(*(x[..., turn * d : (turn + 1) * d] for x in features))


register("ingredients", Ingredients)
