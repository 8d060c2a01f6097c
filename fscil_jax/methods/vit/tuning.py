"""What they share: a cosine classifier with a learnt scale, and prompts for single blocks."""

from collections.abc import Callable
from itertools import pairwise
from typing import ClassVar, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fscil_jax.backbones import Features, Images
from fscil_jax.backbones.transformers import ViT
from fscil_jax.interface import BaseOnly, Batch, Network, Scalars, Session, Tree, tables
from fscil_jax.scores.pooled import cosine

Tokens = Float[Array, "B n d"]


class VitTuning(BaseOnly):
    """Whatever changes the features is kept under `tuned`."""

    default_head = "prototype"
    backbone_type = ViT
    embeds_with: ClassVar[tuple[str, ...]] = ("method/tuned",)

    def initial(self, session: Session) -> Tree:
        shape = session.new_classes, session.feature_shape[1]
        return {"weights": tables.random_table(session.key, shape), "scale": np.ones((), "float32")}

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        branch = params["method"]
        logits = branch["scale"] * cosine(batch.features.pooled, self.rows(branch))
        return batch.cross_entropy(logits), {}

    def rows(self, branch: Tree) -> Float[Array, "C d"]:
        return branch["weights"]


def depth(session: Session) -> int:
    return cast(ViT, session.backbone).depth


def token_width(session: Session) -> int:
    """CLIP's tokens are wider than its pooled feature."""
    return cast(ViT, session.backbone).width


def with_prompts(
    params: Tree, net: Network, images: Images, prompts: Callable[[int, Tokens], list[Tokens]]
) -> Features:
    """Block `i`, counted from 0, also sees `prompts(i, its input)`, which are dropped after it."""
    x = net(params, images, until=net.layers[0])
    for number, (before, block) in enumerate(pairwise(net.layers)):
        longer = jnp.concatenate([x, *prompts(number, x)], axis=1)
        x = net(params, longer, after=before, until=block)[:, : x.shape[1]]
    return net(params, x, after=net.layers[-1])


def for_each(tokens: Float[Array, "n d"], images: Images) -> Tokens:
    return jnp.broadcast_to(tokens, (len(images), *tokens.shape))
