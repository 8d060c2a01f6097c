"""APER (Zhou et al., IJCV 2024): prototypes of the original and the adapted features, joined."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, PRNGKeyArray
from pydantic import NonNegativeFloat, PositiveInt

from fscil_jax.backbones import Features, Images
from fscil_jax.interface import Batch, Network, Session, Stage, Tree, tables
from fscil_jax.methods.vit.tuning import (
    Tokens,
    VitTuning,
    depth,
    for_each,
    token_width,
    with_prompts,
)

ADAPTER_SCALE, DROPOUT = 0.1, 0.1


class Aper(VitTuning):
    variant: Literal["adapter", "shallow", "deep", "ssf"] = "adapter"
    """What trains: an `adapter`, `shallow` or `deep` prompts, or scales and shifts (`ssf`)."""
    width: PositiveInt = 64
    """An adapter's hidden width."""
    prompts: PositiveInt = 5
    """Prompt tokens, at the input or for each block."""
    ssf_noise: NonNegativeFloat = 0.0
    """The deviation of the first scales from 1, and of the first shifts from 0. The authors'
    recipes set 0.02, which harms the features by more than a short schedule wins back."""

    def begin(self, params: Tree, session: Session) -> Tree:
        if session.index:
            return params["method"]
        blocks, d = depth(session), token_width(session)
        if self.variant == "adapter":
            down = tables.random_table(jax.random.fold_in(session.key, 1), (blocks * self.width, d))
            tuned = {
                "down": down.reshape(blocks, self.width, d),
                "down_bias": np.zeros((blocks, self.width)),
                "up": np.zeros((blocks, self.width, d)),
                "up_bias": np.zeros((blocks, d)),
            }
        elif self.variant == "ssf":  # The linear layers and the norms are those with a bias.
            rng = session.numpy_rng()
            tuned = unflatten_dict(
                {
                    (*keys[:-1], name): rng.normal(centre, self.ssf_noise, leaf.shape)
                    for keys, leaf in sorted(flatten_dict(params["backbone"]).items())
                    for name, centre in (("scale", 1), ("shift", 0))
                    if keys[-1] == "bias"
                }
            )
        else:
            tuned = {"tokens": np.zeros((blocks if self.variant == "deep" else 1, self.prompts, d))}
        return self.initial(session) | {"tuned": jax.tree.map(np.float32, tuned)}

    def stage(self, session: Session) -> Stage:
        def forward(params: Tree, net: Network, batch: Batch) -> Batch:
            images = jnp.asarray(batch.images)
            return batch.replace(features=self.adapted(params, net, images, batch.row_keys))

        return replace(super().stage(session), forward=forward)

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        adapted = self.adapted(params, net, images)
        return Features(adapted.patches, jnp.hstack([net(params, images).pooled, adapted.pooled]))

    def adapted(
        self, params: Tree, net: Network, images: Images, keys: PRNGKeyArray | None = None
    ) -> Features:
        """`keys` are dropout's, one an image."""
        tuned = params["method"]["tuned"]
        if self.variant == "deep":
            return with_prompts(
                params, net, images, lambda block, _: [for_each(tuned["tokens"][block], images)]
            )
        if self.variant == "shallow":
            x = net(params, images, until="embed")
            x = jnp.concatenate([x, for_each(tuned["tokens"][0], images)], axis=1)
            patches, pooled = net(params, x, after="embed")
            return Features(patches[:, : -self.prompts], pooled)
        wrapper = scaling(tuned) if self.variant == "ssf" else adapting(tuned, net.layers[1:], keys)
        with net.wrapping(wrapper):
            return net(params, images)


Call = Callable[[Tokens], Tokens]


def scaling(tuned: Tree) -> Callable[[str, Call, Tokens], Tokens]:
    leaves = flatten_dict(tuned, sep="/")

    def wrapper(path: str, call: Call, x: Tokens) -> Tokens:
        y = call(x)
        if f"{path}/scale" not in leaves:
            return y
        scale, shift = (
            jnp.broadcast_to(leaves[f"{path}/{k}"], y.shape) for k in ("scale", "shift")
        )
        return (y * scale + shift).astype(y.dtype)

    return wrapper


def adapting(
    tuned: Tree, blocks: tuple[str, ...], keys: PRNGKeyArray | None
) -> Callable[[str, Call, Tokens], Tokens]:
    """Beside each block's MLP, `0.1 up(dropout(relu(down(h))))` of the stream after attention."""
    inputs: dict[str, Array] = {}

    def wrapper(path: str, call: Call, x: Tokens) -> Tokens:
        inputs[path] = x
        if path not in blocks:
            return call(x)
        y, number = call(x), blocks.index(path)
        own = {name: leaf[number] for name, leaf in tuned.items()}
        hidden = jax.nn.relu(inputs[f"{path}/norm2"] @ own["down"].T + own["down_bias"][None, None])
        if keys is not None:
            kept = jax.vmap(
                lambda key: jax.random.bernoulli(
                    jax.random.fold_in(key, number), 1 - DROPOUT, hidden.shape[1:]
                )
            )(keys)
            hidden = hidden * kept / (1 - DROPOUT)
        return y + ADAPTER_SCALE * (hidden @ own["up"] + own["up_bias"][None, None])

    return wrapper
