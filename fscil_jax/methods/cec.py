"""CEC (Zhang et al., CVPR 2021): attention among the prototypes and the query adapts them all."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.data.views import View
from fscil_jax.heads.prototype import with_prototypes
from fscil_jax.interface import Batch, Head, Method, Network, Scalars, Session, Stage, Tree
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods.prototype import CosineTraining, Prototype
from fscil_jax.scores.pooled import cosine


class Cec(CosineTraining, Head):
    """A second stage trains the `attention`, on episodes in which turned images are new classes."""

    default_head = "cec"
    stands_alone = False
    reads = ("pooled",)
    class_tables = ("prototypes",)

    way: int = Field(15, ge=2)
    """Classes per episode, before their turned copies."""
    queries: PositiveInt = 15
    """Queries per class. The devices must divide `way * (1 + queries)`."""
    episodes: PositiveInt = 50
    """Episodes per epoch of the second stage."""
    episode_epochs: NonNegativeInt | None = None
    """Epochs of that stage. By default `train.epochs`."""
    attention_rate: PositiveFloat = 2e-4
    """The attention's learning rate, which halves after each fifth of the stage."""
    backbone_rate: PositiveFloat = 2e-3
    """The backbone's, likewise."""

    def stages_done_by(self, other: Method) -> int:
        return int(isinstance(other, Prototype))

    def check_training(self, training: Training, view: View) -> None:
        if not self._episode_epochs(training):
            raise UserError(
                "its attention would stay random. Set train.epochs or cec.episode_epochs above 0."
            )

    def _episode_epochs(self, training: Training) -> int:
        return training.epochs if self.episode_epochs is None else self.episode_epochs

    def begin(self, params: Tree, session: Session) -> Tree:
        branch, d = super().begin(params, session), session.feature_shape[1]
        if "attention" in branch:
            return branch
        matrices = jax.random.normal(jax.random.fold_in(session.key, 1), (4, d, d)) / d**0.5
        vectors = {"bias": np.zeros(d), "gain": np.ones(d), "shift": np.zeros(d)}
        attention = dict(zip("QKVO", matrices, strict=True)) | jax.tree.map(np.float32, vectors)
        return branch | {"attention": attention}

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        if session.index:
            return ()
        training = session.training.steady(
            epochs=self._episode_epochs(session.training),
            batch_size=min(self.way, session.new_classes) * (1 + self.queries),
            learning_rate=self.attention_rate,
            milestones=(0.2, 0.4, 0.6, 0.8),
            milestone_factor=0.5,
        )
        faster = optax.masked(
            optax.scale(self.backbone_rate / self.attention_rate),
            lambda leaves: {path: path.startswith("backbone/") for path in leaves},
        )
        episodes = Stage(
            name="episodes",
            loss=self.episode_loss,
            forward=with_turned_copies,
            trainable=("backbone", "method/attention"),
            examples=session.examples,
            training=training,
            optimiser=optax.chain(training.optimiser(self.episodes), faster),
            steps_per_epoch=self.episodes,
            images_per_class=1 + self.queries,
            update_statistics=False,
            slows_backbone=False,
        )
        return replace(self.stage(session), trainable=("backbone", "method/weights")), episodes

    def episode_loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        """Each class's first image is its shot, and the others are its queries."""
        each, pooled = 1 + self.queries, batch.features.pooled
        prototypes = jnp.vstack([batch.gather(half)[::each] for half in jnp.split(pooled, 2)])
        labels = jnp.hstack([batch.rows // each, batch.rows // each + len(prototypes) // 2])
        keys = jax.vmap(jax.random.split)(batch.row_keys).T.ravel()
        cosines = jax.vmap(adapted_cosines, (None, None, 0, 0))(
            params["method"]["attention"], prototypes, pooled, keys
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(self.scale * cosines, labels)
        return (losses * jnp.tile(batch.rows % each > 0, 2)).mean() * each / self.queries, {}

    @property
    def headline(self) -> str:
        return "adapted"

    def enrol(self, params: Tree, session: Session) -> Tree:
        head = params["head"] | {"attention": params["method"]["attention"]}
        return with_prototypes(head, params, session)

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        prototypes, is_class = head["prototypes"], head.get("is_class")
        adapted = jax.vmap(
            lambda x: adapted_cosines(head["attention"], prototypes, x, is_class=is_class)
        )
        return {
            "adapted": adapted(features.pooled),
            "prototype": cosine(features.pooled, prototypes),
        }


def with_turned_copies(params: Tree, net: Network, batch: Batch) -> Batch:
    """Each class draws its own turn."""
    images = jnp.asarray(batch.images)
    turns = jnp.stack([jnp.rot90(images, quarters, (1, 2)) for quarters in (1, 2, 3)])
    of_class = jax.vmap(jax.random.fold_in, (None, 0))(batch.key, batch.labels)
    chosen = jax.vmap(lambda key: jax.random.randint(key, (), 0, 3))(of_class)
    turned = turns[chosen, jnp.arange(len(images))]
    return batch.replace(features=net(params, jnp.vstack([images, turned])))


def adapted_cosines(
    attention: Tree,
    prototypes: Float[Array, "C d"],
    query: Float[Array, " d"],
    key: PRNGKeyArray | None = None,
    is_class: Bool[Array, " C"] | None = None,
) -> Float[Array, " C"]:
    """After `Z' = LayerNorm(Z + softmax(Z Q (Z K)^T / sqrt(d)) Z V O + b)`. `key` is dropout's."""

    def times(matrix: Array) -> Array:  # In two parts, as only the second differs between images.
        return jnp.vstack([prototypes @ matrix, query @ matrix])

    def dropout(x: Array, rate: float, site: int) -> Array:
        if key is None:
            return x
        return (
            x * jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape) / (1 - rate)
        )

    logits = times(attention["Q"]) @ times(attention["K"]).T / len(query) ** 0.5
    weights = jax.nn.softmax(
        logits, where=None if is_class is None else jnp.append(is_class, True)[None]
    )
    change = (
        dropout(weights, 0.1, 0) @ times(attention["V"] @ attention["O"]) + attention["bias"][None]
    )
    rows = jax.nn.standardize(jnp.vstack([prototypes, query]) + dropout(change, 0.5, 1))
    rows = rows * attention["gain"][None] + attention["shift"][None]
    return cosine(rows[-1:], rows[:-1])[0]
