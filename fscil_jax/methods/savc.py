"""SAVC (Song et al., CVPR 2023): transformed images are classes, learnt by momentum contrast."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import BeforeValidator, Field, PositiveInt

from fscil_jax.backbones import Features, Images
from fscil_jax.core.options import Fraction, Proportion
from fscil_jax.data.augment import augmentations
from fscil_jax.heads.prototype import with_prototypes
from fscil_jax.interface import Batch, Head, Network, Scalars, Session, Stage, Tree, tables
from fscil_jax.methods.prototype import CosineTraining
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise

Rows = Float[Array, "B e"]

TRANSFORMS = {2: ((0, 0), (2, 0)), 12: tuple(np.ndindex(4, 3))}  # Quarter turns, channel shifts.
TEMPERATURE, LARGE_WEIGHT, SMALL_WEIGHT = 0.07, 0.2, 0.8


class Savc(CosineTraining, Head):
    """An image's pooled feature is those of its transforms, end to end."""

    default_head = "savc"
    stands_alone = False
    reads = ("pooled",)
    class_tables = ("prototypes",)
    embeds_with = ()
    stored_tables = ()

    transforms: Annotated[Literal[2, 12], BeforeValidator(int)] = 2
    """2 is a half turn. 12 is four turns times three orders of the channels."""
    small_crops: int = Field(4, ge=1, le=16)
    """Small crops of each image."""
    small_side: Fraction = 18 / 32
    """Their side, as a share of the view's."""
    small_areas: tuple[Fraction, Fraction] = (0.2, 0.7)
    """The least and the most of the view that one covers."""
    dimensions: PositiveInt = 32
    """The size of the projector's output."""
    momentum: Proportion = 0.995
    """The momentum of the key encoder."""
    queue: PositiveInt = 8192
    """Keys that are kept."""

    def initial(self, session: Session) -> Tree:
        keys, d = jax.random.split(session.key, 4), session.feature_shape[1]
        return {
            "weights": tables.random_table(keys[0], (session.new_classes * self.transforms, d)),
            "projector": {
                "hidden": tables.random_table(keys[1], (d, d)),
                "output": tables.random_table(keys[2], (self.dimensions, d)),
            },
            "queue": {
                "keys": normalise(jax.random.normal(keys[3], (self.queue, self.dimensions))),
                "labels": np.full(self.queue, -1, np.int32),
            },
        }

    def begin(self, params: Tree, session: Session) -> Tree:
        branch = super().begin(params, session)
        if session.index:
            return branch
        return branch | {"teacher": _encoder(params | {"method": branch})}

    def finish(self, params: Tree, session: Session) -> Tree:
        return {"weights": params["method"]["weights"]}

    def stage(self, session: Session) -> Stage:
        def enqueue(params: Tree, batch: Batch) -> Tree:
            def image_by_image(rows: Array) -> Array:  # So the devices do not decide the order.
                by_transform = rows.reshape(self.transforms, -1, *rows.shape[1:])
                return batch.gather(by_transform.swapaxes(0, 1).reshape(rows.shape))

            newest = jax.tree.map(
                image_by_image, {"keys": batch.extras["keys"], "labels": batch.labels}
            )
            return jax.tree.map(
                lambda *parts: jnp.concatenate(parts)[: self.queue],
                newest,
                params["method"]["queue"],
            )

        coloured = augmentations("colour_jitter", "greyscale")
        return replace(
            super().stage(session),
            forward=self.encode,
            views=3 + self.small_crops,
            augment=(augmentations(), *[coloured] * (2 + self.small_crops)),
            carry={"method/teacher": partial(follow, self.momentum), "method/queue": enqueue},
        )

    def encode(self, params: Tree, net: Network, batch: Batch) -> Batch:
        """An image's views are the plain one, a large query, the key, and the small queries."""
        views, images = 3 + self.small_crops, jnp.asarray(batch.images)
        plain, large, key = (self._transformed(images[view::views]) for view in range(3))
        small = np.flatnonzero(np.arange(len(images)) % views >= 3)
        crop = partial(
            random_crop, side=round(self.small_side * images.shape[1]), areas=self.small_areas
        )
        crops = self._transformed(jax.vmap(crop)(images[small], batch.row_keys[small]))
        projector, teacher = params["method"]["projector"], params["method"]["teacher"]
        by_teacher = net(params | {"backbone": teacher["backbone"]}, key, remember=False)
        extras = {
            "keys": projected(teacher["projector"], by_teacher),
            "large": projected(projector, net(params, large, remember=False)),
            "small": projected(projector, net(params, crops, remember=False)),
        }
        labels = batch.labels[::views][None] * self.transforms + np.arange(self.transforms)[:, None]
        return batch.replace(features=net(params, plain), labels=labels.ravel(), extras=extras)

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        own, queue = (batch.extras["keys"], batch.labels), params["method"]["queue"]
        of_crops = (jnp.repeat(rows, self.small_crops, axis=0) for rows in own)
        terms = {
            "classes": super().loss(params, batch)[0],
            "large": contrast(batch.extras["large"], *own, queue),
            "small": contrast(batch.extras["small"], next(of_crops), next(of_crops), queue),
        }
        contrasts = LARGE_WEIGHT * terms["large"] + SMALL_WEIGHT * terms["small"]
        return terms["classes"] + contrasts, terms

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        patches, pooled = net(params, self._transformed(images))
        return Features(patches[: len(images)], jnp.hstack(jnp.split(pooled, self.transforms)))

    @property
    def headline(self) -> str:
        return "transforms"

    def enrol(self, params: Tree, session: Session) -> Tree:
        return with_prototypes(params["head"], params, session)

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        parts = (
            x.reshape(len(x), self.transforms, -1).swapaxes(0, 1)
            for x in (features.pooled, head["prototypes"])
        )
        cosines = jax.vmap(cosine)(*parts)
        return {"transforms": cosines.mean(axis=0), "prototype": cosines[0]}

    def _transformed(self, images: Images) -> Images:
        """All of the images under the first transform, then all under the second, and so on."""
        pairs = TRANSFORMS[self.transforms]
        return jnp.vstack(
            [jnp.roll(jnp.rot90(images, turns, (1, 2)), shift, 3) for turns, shift in pairs]
        )


def follow(momentum: float, params: Tree, batch: Batch) -> Tree:
    """The teacher after a step."""
    return optax.incremental_update(_encoder(params), params["method"]["teacher"], 1 - momentum)


def contrast(queries: Rows, keys: Rows, labels: Int[Array, " B"], queue: Tree) -> Float[Array, ""]:
    """The mean over positives `p` of `log(1 + sum over negatives n of exp(s_n - s_p))`."""
    logits = (
        jnp.column_stack([(queries * keys).sum(axis=1), queries @ queue["keys"].T]) / TEMPERATURE
    )
    positive = jnp.pad(
        labels[:, None] == queue["labels"][None], ((0, 0), (1, 0)), constant_values=True
    )
    rivals = jax.nn.logsumexp(jnp.where(positive, -1e4, logits), axis=1, keepdims=True)
    return jax.nn.softplus(rivals - logits).mean(axis=1, where=positive).mean()


def projected(projector: Tree, features: Features) -> Rows:
    return normalise(jax.nn.relu(features.pooled @ projector["hidden"].T) @ projector["output"].T)


def random_crop(
    image: Float[Array, "H W 3"], key: PRNGKeyArray, side: int, areas: tuple[float, float]
) -> Float[Array, "side side 3"]:
    area, aspect, *corner = jax.random.uniform(key, (4,))
    area = areas[0] + area * (areas[1] - areas[0])
    shares = jnp.sqrt(area * (4 / 3) ** (jnp.array([1, -1]) * (2 * aspect - 1))).clip(max=1)
    scale = side / (shares * len(image))
    shift = -scale * jnp.stack(corner) * (1 - shares) * len(image)
    return jax.image.scale_and_translate(image, (side, side, 3), (0, 1), scale, shift, "linear")


def _encoder(params: Tree) -> Tree:
    return {"backbone": params["backbone"], "projector": params["method"]["projector"]}
