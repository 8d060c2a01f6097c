"""CASP (Huang et al., Pattern Recognition 2026): biases steer the class token's attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fscil_jax.backbones import Features, Images
from fscil_jax.backbones.transformers import ViT
from fscil_jax.core.errors import UserError
from fscil_jax.interface import BaseOnly, Batch, Network, Scalars, Session, Stage, Tree, tables
from fscil_jax.interface.optimisers import BelowOne
from fscil_jax.methods.vit.tuning import Tokens, depth, token_width
from fscil_jax.scores.pooled import cosine

STEERED = "query", "key", "value"
DEVIATION, MIXING = 0.02, 2.0  # Of the first biases; and both parameters of the share's Beta.


class Casp(BaseOnly):
    """It learns `biases` for each block's query, key and value, and one for the input `token`."""

    default_head = "prototype"
    backbone_type = ViT
    embeds_with: ClassVar[tuple[str, ...]] = ("method/tuned",)

    scale: PositiveFloat = 16.0
    """The scale of the cosine logits in training."""
    dropout: BelowOne = 0.2
    """The share of the attention biases that a step leaves out, for all of its images alike."""
    mixed_weight: NonNegativeFloat = 0.05
    """The weight of the loss on pairs of images whose tokens are blended."""
    mixed_after: PositiveInt | None = None
    """After how many blocks they are blended. By default half of them."""

    def initial(self, session: Session) -> Tree:
        blocks, d = depth(session), token_width(session)
        if (self.mixed_after or 0) > blocks:
            raise UserError(f"casp.mixed_after is {self.mixed_after}, past all {blocks} blocks.")
        biases = session.numpy_rng().normal(0, DEVIATION, (blocks, len(STEERED), d))
        shape = session.new_classes, session.feature_shape[1]
        return {
            "weights": tables.random_table(session.key, shape),
            "tuned": {"token": np.zeros(d, np.float32), "biases": biases.astype(np.float32)},
        }

    def stage(self, session: Session) -> Stage:
        return replace(super().stage(session), forward=self.forward)

    def forward(self, params: Tree, net: Network, batch: Batch) -> Batch:
        for_dropout, for_partners, for_share = jax.random.split(batch.key, 3)
        biases, labels = params["method"]["tuned"]["biases"], batch.gather(batch.labels)
        kept = jax.random.bernoulli(for_dropout, 1 - self.dropout, biases.shape)
        partners = jax.random.permutation(for_partners, len(labels))[batch.rows]
        share = jax.random.beta(for_share, MIXING, MIXING)
        params, layer = with_token(params), net.layers[self.mixed_after or len(biases) // 2]
        with steering(net, biases * kept / (1 - self.dropout)):
            hidden = net(params, jnp.asarray(batch.images), until=layer)
            blended = share * hidden + (1 - share) * batch.gather(hidden)[partners]
            features, mixed = (net(params, x, after=layer) for x in (hidden, blended))
        extras = {"mixed": mixed.pooled, "share": share, "partner_labels": labels[partners]}
        return batch.replace(features=features, extras=extras)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        extras, weights = batch.extras, params["method"]["weights"]
        plain, mixed = (
            self.scale * cosine(x, weights) for x in (batch.features.pooled, extras["mixed"])
        )
        own, other = (
            batch.cross_entropy(mixed, y) for y in (batch.labels, extras["partner_labels"])
        )
        terms = {
            "classes": batch.cross_entropy(plain),
            "mixed": extras["share"] * own + (1 - extras["share"]) * other,
        }
        return terms["classes"] + self.mixed_weight * terms["mixed"], terms

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        with steering(net, params["method"]["tuned"]["biases"]):
            return net(with_token(params), images)


def with_token(params: Tree) -> Tree:
    if "class_token" not in params["backbone"]:
        raise UserError("casp steers a class token, and this backbone has none.")
    token = params["backbone"]["class_token"] + params["method"]["tuned"]["token"][None, None]
    return params | {"backbone": params["backbone"] | {"class_token": token}}


def steering(net: Network, biases: Float[Array, "blocks 3 d"]) -> AbstractContextManager[None]:
    """Within it, each block adds its biases to the class token's query, key and value."""
    by_path = {
        f"{block}/{name}": biases[i, j]
        for i, block in enumerate(net.layers[1:])
        for j, name in enumerate(STEERED)
    }

    def wrapper(path: str, call: Callable[[Tokens], Tokens], x: Tokens) -> Tokens:
        y = call(x)
        return y.at[:, 0].add(by_path[path].astype(y.dtype)) if path in by_path else y

    return net.wrapping(wrapper)
