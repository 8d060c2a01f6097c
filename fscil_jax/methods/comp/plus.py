"""Our own method: a whitened, closed-form head, and a training with closeness in place of reuse.

docs/composition.md derives it.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat

from fscil_jax.backbones import Features, Images
from fscil_jax.core.errors import UserError
from fscil_jax.heads.comp_plus import CompPlusHead
from fscil_jax.interface import Batch, FeatureStream, Network, Scalars, Session, Stage, Tree
from fscil_jax.interface.method import Method
from fscil_jax.methods.closer import closeness
from fscil_jax.methods.comp.training import CompTraining
from fscil_jax.scores.pooled import cosine


class CompPlus(CompTraining, CompPlusHead):
    """The primitives that train only shape the backbone. The head makes its own."""

    default_head = "comp_plus"
    needs_training = False
    embeds_with = ()
    head_only: ClassVar = CompPlusHead.model_fields.keys() - {"power"}
    training_only: ClassVar = {*CompTraining.model_fields, "closeness_weight", "half_turn"} - {
        "power"
    }

    composition_weight: NonNegativeFloat = 1.5
    reuse_weight: NonNegativeFloat = 0.0
    closeness_weight: NonNegativeFloat = 1.0
    """The weight of the closeness term. It is untried beyond CIFAR-100."""
    half_turn: bool = False
    """Train on upside-down images as classes of their own, and describe every image both ways up.
    Patches then have twice the channels. It needs `method=comp_plus`."""

    def stages_done_by(self, other: Method) -> int:
        if isinstance(other, CompPlus) and other.half_turn != self.half_turn:
            raise UserError(f"its comp_plus.half_turn is {other.half_turn}, not {self.half_turn}.")
        return 0

    def begin(self, params: Tree, session: Session) -> Tree:
        if self.half_turn:  # A weights file's tables have no rows for the turned classes.
            params = params | {"method": {}}
        return super().begin(params, session) if session.training.epochs else params["method"]

    def initial(self, session: Session) -> Tree:
        classes = session.new_classes * self.maps_side_by_side
        return super().initial(replace(session, class_counts=(classes,)))

    def stage(self, session: Session) -> Stage:
        stage = super().stage(session)
        if not self.half_turn:
            return stage
        return replace(stage, forward=partial(_with_half_turned, session.new_classes))

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        loss, terms = super().loss(params, batch)
        pooled = batch.gather(batch.features.pooled)
        close = closeness(cosine(pooled, pooled), batch.gather(batch.labels))
        return loss - self.closeness_weight * close, terms | {"closeness": close}

    def finish(self, params: Tree, session: Session) -> Tree:
        # `head=comp` uses any primitives that are kept.
        kept = session.index or (self._keeps_primitives(session) and not self.half_turn)
        return params["method"] if kept else {}

    @property
    def has_own_embed(self) -> bool:
        return self.half_turn or type(self).embed is not CompPlus.embed

    @property
    def maps_side_by_side(self) -> int:
        return 2 if self.half_turn else 1

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        upright = net(params, images)
        if not self.half_turn:
            return upright
        turned = net(params, _upside_down(images))
        # A half turn reverses the patches' order. Undoing it keeps each at its place in the image.
        patches = jnp.concatenate([upright.patches, turned.patches[:, ::-1]], axis=2)
        return Features(patches, jnp.concatenate([upright.pooled, turned.pooled], axis=1))

    def _base_from_data(self, params: Tree, session: Session) -> Tree:
        if not self.half_turn:
            return super()._base_from_data(params, session)
        count = self.primitives or session.feature_shape[0]
        ways_up = (
            self._from_data(_one_way_up(session.features(params), turn), count, session)
            for turn in (0, 1)
        )
        rows = jax.tree.map(lambda *each: np.concatenate(each), *ways_up)
        return rows | {"scale": np.float32(self.scale)}


def _one_way_up(stream: FeatureStream, turn: int) -> FeatureStream:
    for features, labels in stream:
        yield Features(*(jnp.split(both, 2, axis=-1)[turn] for both in features)), labels


def _upside_down(images: Images) -> Images:
    return images[:, ::-1, ::-1]


def _with_half_turned(classes: int, params: Tree, net: Network, batch: Batch) -> Batch:
    """Each image is turned by even chance, and its label then comes `classes` later."""
    turned, images = jax.vmap(jax.random.bernoulli)(batch.row_keys), jnp.asarray(batch.images)
    images = jnp.where(turned[:, None, None, None], _upside_down(images), images)
    return batch.replace(features=net(params, images), labels=batch.labels + classes * turned)
