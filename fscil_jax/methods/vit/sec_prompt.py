"""SEC-Prompt (Liu and Yang, CVPR 2025): each block draws prompts from pools, by its class token."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.backbones import Features, Images
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import BatchSize, SessionField
from fscil_jax.interface import Batch, Network, Scalars, Session, Stage, Tree, tables
from fscil_jax.methods.vit.tuning import Tokens, VitTuning, depth, token_width, with_prompts
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise

COPIES = 3  # Of an image in a session. All but the first get noise.


class SecPrompt(VitTuning):
    """The discriminative pool is its `old` entries and its `new` ones. The `other` pool is fixed
    after the base session. A pool has `keys`, `gates` and `tokens`, by block and entry.
    """

    blocks: PositiveInt = 8
    """Blocks with a discriminative pool, from the second on."""
    other_blocks: PositiveInt = 5
    """Blocks with a non-discriminative pool, likewise."""
    prompts: PositiveInt = 3
    """Tokens of an entry."""
    clustering_weight: NonNegativeFloat = 0.5
    """The weight of the loss that draws one class's discriminative prompts together."""
    session_epochs: SessionField[NonNegativeInt] = 10
    """Passes over a session's shots."""
    session_rate: SessionField[PositiveFloat] = 0.001
    """Their first learning rate, on a cosine schedule."""
    session_batch_size: SessionField[BatchSize] = 16
    """Their batch size, before the copies."""
    session_noise: SessionField[NonNegativeFloat] = 0.5
    """The deviation of the noise on the copies' first non-discriminative matches."""

    def begin(self, params: Tree, session: Session) -> Tree:
        if (most := depth(session) - 1) < 1:
            raise UserError("sec_prompt needs a transformer of at least two blocks.")
        if "class_token" not in params["backbone"]:
            raise UserError("sec_prompt matches by a class token, and this backbone has none.")
        rng, d = session.numpy_rng(), token_width(session)
        entries = max(1, session.new_classes // 2)

        def added_to(pool: Tree) -> Tree:
            return {name: orthonormal(rng, old, entries) for name, old in pool.items()}

        def empty(blocks: int) -> Tree:
            sizes = {"keys": d, "gates": d, "tokens": self.prompts * d}
            return {name: np.zeros((min(blocks, most), 0, k)) for name, k in sizes.items()}

        if session.index == 0:
            pools = {
                "new": added_to(empty(self.blocks)),
                "other": added_to(empty(self.other_blocks)),
            }
            return self.initial(session) | {"tuned": pools}
        branch = params["method"]
        old = discriminative(branch["tuned"])
        return branch | {
            "tuned": branch["tuned"] | {"old": old, "new": added_to(old)},
            "old_weights": branch["weights"],
            "weights": tables.pooled_means(session.features(params)),
        }

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        def forward(params: Tree, net: Network, batch: Batch) -> Batch:
            entries = params["method"]["tuned"]["other"]["keys"].shape[1]
            noise = jax.vmap(lambda key: jax.random.normal(key, (entries,)))(batch.row_keys)
            deviation = self.session_noise if session.index else 0.0
            noise *= jnp.where(batch.rows % COPIES > 0, deviation, 0)[:, None]
            features, prompts = self.prompted(params, net, jnp.asarray(batch.images), noise)
            return batch.replace(features=features, extras={"prompts": prompts})

        stage = replace(self.stage(session), forward=forward)
        if session.index == 0:
            return (stage,)
        training = session.training.steady(
            epochs=self.session_epochs,
            batch_size=self.session_batch_size,
            learning_rate=self.session_rate,
            schedule="cosine",
        )
        trainable = "method/tuned/new", "method/weights", "method/scale"
        return (
            replace(
                stage, trainable=trainable, training=training, views=COPIES, update_statistics=False
            ),
        )

    def rows(self, branch: Tree) -> Float[Array, "C d"]:
        return jnp.vstack([branch[name] for name in ("old_weights", "weights") if name in branch])

    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        alike = batch.labels[:, None] == batch.gather(batch.labels)[None]
        terms = [clustering(own, batch.gather(own), alike) for own in batch.extras["prompts"]]
        apart = jnp.stack(terms).mean()
        classes, _ = super().loss(params, batch)
        return classes + self.clustering_weight * apart, {"clustering": apart}

    def finish(self, params: Tree, session: Session) -> Tree:
        means = tables.pooled_means(session.features(params))
        branch = params["method"] | {"weights": means}
        weights = np.asarray(self.rows(branch))
        return {"tuned": branch["tuned"], "scale": branch["scale"], "weights": weights}

    def keep_rows(self, branch: Tree, kept: Bool[np.ndarray, " C"]) -> Tree:
        return branch | {"weights": branch["weights"][kept]}

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        return self.prompted(params, net, images)[0]

    def prompted(
        self, params: Tree, net: Network, images: Images, noise: Array | float = 0.0
    ) -> tuple[Features, list[Float[Array, "B tokens*d"]]]:
        """The features, and each block's discriminative prompts."""
        tuned, chosen = params["method"]["tuned"], []
        pool, other = discriminative(tuned), tuned["other"]

        def prompts(block: int, x: Tokens) -> list[Tokens]:
            i, drawn = block - 1, []
            if 0 <= i < len(pool["keys"]):
                chosen.append(jax.nn.softmax(matches(pool, i, x[:, 0])) @ pool["tokens"][i])
                drawn.append(chosen[-1])
            if 0 <= i < len(other["keys"]):
                match = matches(other, i, x[:, 0]) + noise * (i == 0)
                drawn.append(jax.nn.relu(-match) @ other["tokens"][i])
            return [tokens.reshape(len(x), self.prompts, -1) for tokens in drawn]

        return with_prompts(params, net, images, prompts), chosen


def discriminative(tuned: Tree) -> Tree:
    parts = [tuned[name] for name in ("old", "new") if name in tuned]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), *parts)


def matches(pool: Tree, block: int, query: Float[Array, "B d"]) -> Float[Array, "B entries"]:
    gated = normalise(query[:, None] * pool["gates"][block][None])
    return jnp.einsum("bed,ed->be", gated, normalise(pool["keys"][block]))


def clustering(
    own: Float[Array, "B k"], everyone: Float[Array, "all k"], alike: Bool[Array, "B all"]
) -> Float[Array, ""]:
    return (alike * (1 - cosine(own, everyone))).sum() / len(own)


def orthonormal(
    rng: np.random.Generator, old: Float[np.ndarray, "blocks entries k"], count: int
) -> Float[np.ndarray, "blocks count k"]:
    """Random unit rows, at right angles to the old ones and to each other while there is room."""
    blocks, entries, k = old.shape
    rows = rng.standard_normal((blocks, count, k))
    if entries + count <= k:
        rows = np.linalg.qr(np.concatenate([old, rows], axis=1).mT).Q.mT[:, entries:]
    return (rows / np.linalg.norm(rows, axis=2, keepdims=True)).astype(np.float32)
