"""ASP (Liu et al., ECCV 2024): prompts that all images share, and prompts encoded from each."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fscil_jax.backbones import Features, Images
from fscil_jax.core.options import Proportion, SessionField
from fscil_jax.interface import Batch, Network, Scalars, Session, Stage, Tree
from fscil_jax.methods.vit.tuning import VitTuning, depth, for_each, token_width, with_prompts
from fscil_jax.scores.transforms import normalise

Prompts = Float[Array, "B blocks tokens d"]

HIDDEN, IMAGES_AT_ONCE = 256, 32


class Asp(VitTuning):
    """The `usual` prompts are the mean of all images'.

    The encoders are affine, so that is also the prompt of the `mean_feature`, which is kept.
    """

    prompts: PositiveInt = 3
    """Tokens of each kind, for each block."""
    usual_share: Proportion = 0.8
    """The share of the mean prompt in an image's."""
    anchor_weight: NonNegativeFloat = 0.1
    """The weight of the loss that draws a feature to its class's anchor."""
    kl_weight: NonNegativeFloat = 0.001
    """The weight of the prompts' divergence from a standard Gaussian."""
    initial_scale: PositiveFloat = 1.0
    """Where the classifier's learnt scale starts, as its authors have it."""
    session_update: SessionField[Proportion] = 0.01
    """The share of a session's shots in the new mean prompt."""

    def begin(self, params: Tree, session: Session) -> Tree:
        def total(params: Tree, net: Network, images: Images, _: Array) -> Tree:
            return {"pooled": net(params, images).pooled.sum(axis=0)}

        mean = session.summed(total, params, session.examples, IMAGES_AT_ONCE)["pooled"]
        mean = mean / len(session.examples)
        branch = params["method"] if session.index else self.initial(session)
        old = branch.get("mean_feature", mean)
        return with_usual(branch | {"mean_feature": old + self.session_update * (mean - old)})

    def initial(self, session: Session) -> Tree:
        e, d, rng = session.feature_shape[1], token_width(session), session.numpy_rng()

        def linear(inputs: int, outputs: int) -> Tree:
            weights = np.float32(rng.uniform(-1, 1, (inputs + 1, outputs)) / inputs**0.5)
            return {"kernel": weights[1:], "bias": weights[0]}  # type: ignore[index]

        encoders = {
            name: {"first": linear(e + d, HIDDEN), "second": linear(HIDDEN, self.prompts * d)}
            for name in ("mean", "spread")
        }
        shared = np.zeros((depth(session), self.prompts, d), np.float32)
        anchors = np.zeros((session.new_classes, e), np.float32)
        tuned = {"shared": shared, "encoders": encoders}
        scale = np.float32(self.initial_scale)
        return super().initial(session) | {"tuned": tuned, "anchors": anchors, "scale": scale}

    def stage(self, session: Session) -> Stage:
        def forward(params: Tree, net: Network, batch: Batch) -> Batch:
            features, kl = self.prompted(params, net, jnp.asarray(batch.images), batch.row_keys)
            return batch.replace(features=features, extras={"kl": kl})

        trained = "weights", "scale", "tuned/shared", "tuned/encoders"
        return replace(
            super().stage(session),
            forward=forward,
            trainable=("backbone", *(f"method/{path}" for path in trained)),
            before_epoch=partial(renewed, session),
        )

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        anchors = params["method"]["anchors"][batch.labels]
        apart = 1 - (normalise(batch.features.pooled) * normalise(anchors)).sum(axis=1).mean()
        terms = {"anchor": apart, "kl": batch.extras["kl"]}
        extra = self.anchor_weight * apart + self.kl_weight * terms["kl"]
        return super().loss(params, batch)[0] + extra, terms

    def finish(self, params: Tree, session: Session) -> Tree:
        return params["method"] if session.index else with_usual(params["method"])

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        return self.prompted(params, net, images)[0]

    def prompted(
        self, params: Tree, net: Network, images: Images, keys: PRNGKeyArray | None = None
    ) -> tuple[Features, Float[Array, ""]]:
        """The features, and the divergence. With `keys`, one an image, the prompts are sampled."""
        tuned, plain = params["method"]["tuned"], net(params, images).pooled
        own, spread = encoded(tuned, "mean", plain), encoded(tuned, "spread", plain)
        sigma = jax.nn.softplus(spread - 5)
        kl = ((own**2 + sigma**2 - 1) / 2 - jnp.log(sigma)).sum(axis=(2, 3)).mean()
        if keys is not None:
            own = own + sigma * jax.vmap(lambda key: jax.random.normal(key, sigma.shape[1:]))(keys)
        own = self.usual_share * tuned["usual"][None] + (1 - self.usual_share) * own
        features = with_prompts(
            params, net, images, lambda i, _: [for_each(tuned["shared"][i], images), own[:, i]]
        )
        return features, kl


def encoded(tuned: Tree, encoder: str, plain: Float[Array, "B d"]) -> Prompts:
    """From each image's prompt-free feature, joined to each block's first shared token."""
    parts, rows = (plain[:, None], tuned["shared"][None, :, 0]), (len(plain), len(tuned["shared"]))
    joined = [jnp.broadcast_to(part, (*rows, part.shape[2])) for part in parts]
    x = jax.lax.stop_gradient(jnp.concatenate(joined, axis=2))
    for layer in map(tuned["encoders"][encoder].get, ("first", "second")):
        x = x @ layer["kernel"] + layer["bias"][None, None]
    return x.reshape(len(plain), *tuned["shared"].shape)


def with_usual(branch: Tree) -> Tree:
    usual = encoded(branch["tuned"], "mean", branch["mean_feature"][None])[0]
    return branch | {"tuned": branch["tuned"] | {"usual": np.asarray(usual)}}


def renewed(session: Session, params: Tree) -> Tree:
    """With a new mean prompt, and each class's anchor: the feature that is nearest to its mean."""
    branch = with_usual(params["method"])
    pooled = session.pooled(params | {"method": branch})
    groups = (pooled[rows] for rows in session.examples.positions_by_class().values())
    anchors = [own[np.argmax(normalise(own) @ own.mean(axis=0))] for own in groups]
    return branch | {"anchors": np.stack(anchors)}
