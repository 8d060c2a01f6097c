"""A backbone, a method and a head, put together: learn a session, score images."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from jaxtyping import Float

from fscil_jax.backbones import Architecture, Features
from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError
from fscil_jax.core.seeds import generator
from fscil_jax.data.dataset import Examples
from fscil_jax.data.pipeline import RawImages
from fscil_jax.interface import FeatureStream, Head, Network, Session, Stage, Tree, tables
from fscil_jax.interface.session import Extract, OfBatch
from fscil_jax.learner import contract
from fscil_jax.learner.embedder import Embedder
from fscil_jax.training import devices, memory, partition, pixels
from fscil_jax.training.features import Extractor, with_labels
from fscil_jax.training.trainer import Observer, Trainer

_SCORED_PER_DEVICE = 64


class Model:
    """Holds compiled functions and caches. Parameters go in and come out; none are kept."""

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        self.settings, self.architecture = settings, architecture
        self.method, self.head = settings.chosen_method, settings.chosen_head
        self._embedder = embedder = Embedder(settings, architecture)
        self.backbone, self.summary = embedder.backbone, embedder.summary
        self.loader, self.cache = embedder.loader, embedder.cache
        self.scoring_batch = _SCORED_PER_DEVICE * devices.local_count()
        self._score = _scoring(self.head)
        self._reserved = 0

    def reserve(self, classes: int) -> None:
        """Score any number of classes up to this one with the same program."""
        self._reserved = classes

    def with_settings(self, settings: Settings) -> "Model":
        """With the same programs and caches, for settings with the same `Embedder.key`."""
        other = copy.copy(self)
        other.settings = settings
        other.method, other.head = settings.chosen_method, settings.chosen_head
        if other.head != self.head:
            other._score = _scoring(other.head)
        return other

    @property
    def extractor(self) -> Extractor:
        """Of the features that the head sees."""
        return self._embedder.for_head(self.settings)

    @property
    def feature_shape(self) -> tuple[int, int]:
        _, patches, channels = self.summary.features.patches.shape
        return patches, channels

    @property
    def embedded_shape(self) -> tuple[int, int]:
        """Of the patches that the head sees."""
        patches, channels = self.feature_shape
        return patches, channels * self.method.maps_side_by_side

    def can_keep_patches(self, *some: Examples) -> bool:
        """Whether theirs are kept already, or fit `data.cache_mb` or `data.temporary_mb`."""
        images = sum(len(examples) for examples in some if not self.extractor.holds(examples))
        patches, channels = self.embedded_shape
        return not images or self.cache.has_room(4 * (patches + 1) * channels * images)

    @property
    def features_are_fixed(self) -> bool:
        """Whether an image has the same ones in every session."""
        method = self.method
        return self.settings.backbone.frozen and not (method.has_own_embed or method.rewrites)

    def random_params(self) -> Tree:
        params, train = self._embedder.random_params(self._key("backbone")), self.settings.train
        if train.zero_residuals and train.epochs:
            for block in params["backbone"].values():
                if "layer2" in block:
                    block["layer2"]["scale"] = np.zeros_like(block["layer2"]["scale"])
        return params

    def session(
        self, class_names: Sequence[Sequence[str]], own: Examples, earlier: Sequence[Examples] = ()
    ) -> Session:
        """`class_names` has each session's, this one's last."""
        index = len(class_names) - 1

        def squared_gradients(params: Tree, stage: Stage, max_batches: int) -> Tree:
            trainer = self.trainer(params, stage, index, 0, Observer())
            return trainer.squared_gradients(params, max_batches)

        return Session(
            class_counts=tuple(map(len, class_names)),
            class_names=tuple(name for names in class_names for name in names),
            examples=own,
            earlier=tuple(earlier) if self.method.needs_old_data else (),
            features=self._reader(self.extractor, own, index, "patches" in self.head.reads),
            squared_gradients=squared_gradients,
            summed=self._summed,
            backbone=self.backbone,
            layers=self._trainable_layers(),
            last_layers=self._trainable_layers,
            loader=self.loader,
            feature_shape=self.feature_shape,
            training=self.settings.train,
            key=self._key("session", index),
        )

    def _summed(self, function: OfBatch, params: Tree, examples: Examples, batch_size: int) -> Tree:
        @jax.jit
        def of_batch(params: Tree, raw: RawImages, labels: np.ndarray) -> Tree:
            images = pixels.prepare(raw, self.loader.view)
            return function(params, Network(self.backbone, self.summary), images, labels)

        labels = np.split(examples.labels, range(batch_size, len(examples), batch_size))
        batches = self.loader.single_pass(examples, batch_size)
        return jax.device_get(
            reduce(optax.tree.add, map(partial(of_batch, params), batches, labels))
        )

    def _trainable_layers(self, blocks: int | None = None) -> tuple[str, ...]:
        """Of all of the backbone's blocks, or of its last so many."""
        if self.settings.backbone.frozen:
            return ()
        limits = [
            count for count in (blocks, self.settings.backbone.trained_blocks) if count is not None
        ]
        return self.summary.parameters_after(
            self.summary.before_last(min(limits)) if limits else None
        )

    def _reader(self, extractor: Extractor, own: Examples, index: int, patches: bool) -> Extract:
        frozen, parts = self.settings.backbone.frozen, {self.settings.method, self.settings.head}
        read_once = (
            not (index or self.settings.train.epochs) and len(parts) == 1 and self.head.stands_alone
        )

        def features(
            params: Tree, examples: Examples | None = None, *, augment: bool = False
        ) -> FeatureStream:
            examples = own if examples is None else examples
            if frozen and not read_once and (not patches or self.can_keep_patches(examples)):
                batches = extractor.cached(params, examples, patches=patches).batches(
                    self.scoring_batch
                )
            else:
                seed = self._seed("shots", index) if augment and not frozen else None
                batches = extractor.stream(params, examples, seed)
            yield from with_labels(batches, examples)

        return features

    def _for_method(self, session: Session) -> Session:
        """Whatever the head averages or reads, so that it has no say in what is trained."""
        reader = self._reader(self._embedder.plain, session.examples, session.index, patches=True)
        return replace(session, features=reader)

    def learn(
        self, params: Tree, session: Session, observer: Observer | None = None, stages_done: int = 0
    ) -> Tree:
        """The parameters after `session`: the method trains, then the head enrols."""
        observer = observer or Observer()
        with self.extractor.temporary(), memory.memory_advice("The session"):
            params = self.begin(params, session)
            stages = contract.stages(
                self.method, self.method.stages(params, self._for_method(session))
            )
            if resumed := observer.resume() if stages else None:
                # A snapshot may predate some leaves that `begin` now makes.
                params = partition.merge(
                    *(partition.split(p, ())[1] for p in (params, resumed.params))
                )
            elif stages and not (session.index or stages_done):
                contract.check_fields_apply(stages[0], self.settings, self.summary)
            for number, stage in enumerate(stages):
                if stage.training.epochs and number >= (resumed.stage if resumed else stages_done):
                    trainer = self.trainer(params, stage, session.index, number, observer)
                    params = trainer.run(
                        params, resumed if resumed and resumed.stage == number else None
                    )
            return self.conclude(params, session)

    def begin(self, params: Tree, session: Session) -> Tree:
        if not session.index:
            unseen: Any = dict.fromkeys(("features", "summed", "squared_gradients"))
            start = partial(self.method.start_session, params, replace(session, **unseen))
            memory.check_result("What the method trains", start)
        with devices.full_precision():
            started = self.method.start_session(params, self._for_method(session))
        return contract.parameters(self.method, "begin", started)

    def conclude(self, params: Tree, session: Session) -> Tree:
        with devices.full_precision():
            ended = self.method.end_session(params, self._for_method(session))
        return self.enrol(contract.parameters(self.method, "finish", ended), session)

    def enrol(self, params: Tree, session: Session) -> Tree:
        with devices.full_precision():
            enrolled = params | {"head": self.head.enrol(params, session)}
        params = jax.tree.map(np.asarray, contract.parameters(self.head, "enrol", enrolled))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params["head"])):
            raise UserError(
                f"Session {session.index} left weights that are not finite in the head "
                f"{self.settings.head!r}. Lower its learning rate."
            )
        return params

    def trainer(
        self, params: Tree, stage: Stage, session: int, number: int, observer: Observer
    ) -> Trainer:
        partition.check_paths("trainable path", stage.trainable, params)
        partition.check_paths("carried path", stage.carry, params)
        chosen, training = self.settings.backbone, stage.training
        stage = self._within_trainable_layers(stage, params)
        backbone = self.backbone.clone(
            axis_name=devices.AXIS,
            dtype=jnp.dtype(devices.precision(training.precision)),
            stochastic_depth=training.stochastic_depth,
        )
        fixed_until = (
            self.summary.before_last(chosen.trained_blocks) if chosen.trained_blocks else None
        )
        cached = (
            None
            if self._needs_images(stage, params)
            else self._embedder.plain.cached(params, stage.examples)
        )
        return Trainer(
            stage=stage,
            number=number,
            network=Network(
                backbone,
                self.summary,
                fixed_until=fixed_until,
                rematerialise=training.rematerialise,
            ),
            embed=self.method.embed,
            backbone_rate=chosen.rate_factor if stage.slows_backbone else 1,
            loader=self.loader if stage.augmented else self.loader.unaugmented,
            transforms=self.settings.chosen_transforms if stage.augmented else (),
            cached=cached,
            seed=self._seed("stage", session, number),
            observer=observer,
            settles_after=None if session else self.settings.train.settles_after,
        )

    def _within_trainable_layers(self, stage: Stage, params: Tree) -> Stage:
        """Whatever a stage asks for, it trains no layer that the config holds still."""
        frozen = self.settings.backbone.frozen
        held = [f"backbone/{name}" for name in params["backbone"].keys() - self._trainable_layers()]
        leaves, _ = partition.split(params, stage.trainable)
        return replace(
            stage,
            trainable=tuple(path for path in leaves if not partition.below(path, held))
            if held
            else stage.trainable,
            update_statistics=stage.update_statistics and not frozen,
        )

    def _needs_images(self, stage: Stage, params: Tree) -> bool:
        if not self.settings.backbone.frozen or stage.forward or stage.augment:
            return True
        moving, _ = partition.split(params, [*stage.trainable, *stage.carry])
        return any(partition.below(path, self._embedder.paths) for path in moving)

    def scores(
        self, params: Tree, read: Callable[[Extractor, Tree], Iterable[Features]]
    ) -> Iterator[dict[str, Float[np.ndarray, "B C"]]]:
        """The head's scores, for what `read` gives: batches of at most `scoring_batch` images."""
        score, others = self._scoring_by(params["head"]), self.head.other_backbones(params)
        sibling = partial(self._embedder.sibling, self.extractor)
        streams = {
            name: iter(read(sibling(name), params | {"backbone": weights}))
            for name, weights in others.items()
            if not self.settings.backbone.frozen  # Then they are all the same network.
        }
        for batch in read(self.extractor, params):
            more = {name: next(streams[name]) if streams else batch for name in others}
            yield score(batch, more)

    def class_count(self, params: Tree) -> int:
        """How many columns the head's scores have, found without computing any."""

        def scores(params: Tree) -> Tree:
            blank = jnp.zeros((1, self.summary.image_size, self.summary.image_size, 3))
            features = self.method.embed(params, Network(self.backbone, self.summary), blank)
            others = dict.fromkeys(self.head.other_backbones(params), features)
            return self.head.scores(params["head"], features, **others)

        return jax.eval_shape(scores, params)[self.head.headline].shape[1]

    def scorer(self, params: Tree) -> Callable[[Features], dict[str, Float[np.ndarray, "B C"]]]:
        """For a frozen backbone, which stands for all of a head's `other_backbones` too."""
        score, others = self._scoring_by(params["head"]), self.head.other_backbones(params)
        return lambda batch: score(batch, dict.fromkeys(others, batch))

    def _scoring_by(self, branch: Tree) -> Callable[[Features, Tree], Tree]:
        """With its class tables padded, if the head allows that."""
        classes, axis = None, self.head.class_axis
        if self.head.class_tables:
            own, shared = partition.split(branch, self.head.class_tables)
            classes = next(iter(own.values())).shape[axis]
            rows = self._reserved if classes <= self._reserved else tables.padded_size(classes)
            longer = {path: tables.padded(table, rows, axis) for path, table in own.items()}
            branch = unflatten_dict(shared | longer, sep="/")
            branch["is_class"] = np.arange(rows) < classes
        placed = devices.place(branch)

        def score(features: Features, others: dict[str, Features]) -> Tree:
            scores = self._score(placed, (features, others))
            return {name: values[:, :classes] for name, values in scores.items()}

        return score

    def _seed(self, purpose: str, *position: int) -> int:
        return int(generator(self.settings.seed, purpose, *position).integers(2**31))

    def _key(self, purpose: str, *position: int) -> jax.Array:
        return jax.random.key(self._seed(purpose, *position))


def _scoring(head: Head) -> Callable[[Tree, Any], dict[str, np.ndarray]]:
    def score(branch: Tree, seen: tuple[Features, dict[str, Features]]) -> Tree:
        return contract.scores(head, head.scores(branch, seen[0], **seen[1]), len(seen[0].pooled))

    return devices.data_parallel(score, _SCORED_PER_DEVICE)
