"""A backbone, a method and a head, put together: learn a session, score images."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from fscil_jax import backbones
from fscil_jax.backbones import Architecture, Features
from fscil_jax.config.settings import Settings
from fscil_jax.data.cache import RowCache
from fscil_jax.data.dataset import Examples
from fscil_jax.data.pipeline import Loader
from fscil_jax.errors import UserError
from fscil_jax.interface.method import Extract, FeatureStream, Session, Stage, Tree
from fscil_jax.seeds import generator
from fscil_jax.training import devices, partition
from fscil_jax.training.features import Extractor
from fscil_jax.training.trainer import Observer, Trainer

_SCORED_PER_DEVICE = 64


class Model:
    """Holds compiled functions and caches. Parameters go in and come out; none are kept."""

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        self.settings, self.architecture = settings, architecture
        self.method, self.head = settings.chosen_method, settings.chosen_head
        self.backbone = backbones.build(architecture)
        self.loader = Loader(settings.view, settings.data.workers)
        self.cache = RowCache(settings.data.cache_mb * 2**20)
        self.extractor = Extractor(self.backbone, self.loader, self.cache, mirror=settings.mirrors)
        self._unmirrored = Extractor(self.backbone, self.loader, self.cache)
        self.scoring_batch = _SCORED_PER_DEVICE * devices.local_count()
        self._siblings: dict[str, Extractor] = defaultdict(self.extractor.sibling)
        self._score = devices.data_parallel(
            lambda head, seen: self.head.scores(head, seen[0], **seen[1]), _SCORED_PER_DEVICE
        )

    def under(self, settings: Settings) -> "Model":
        """With the same programs and caches, for settings with the same view, backbone and head."""
        other = copy.copy(self)
        other.settings, other.method = settings, settings.chosen_method
        other.head = settings.chosen_head
        return other

    @cached_property
    def _shapes(self) -> tuple[Features, Tree]:
        size = self.settings.view.size
        blank = jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)
        return jax.eval_shape(
            lambda x: self.backbone.init_with_output(jax.random.key(0), x, train=False), blank
        )

    @property
    def feature_shape(self) -> tuple[int, int]:
        _, patches, channels = self._shapes[0].patches.shape
        return patches, channels

    def random_params(self) -> Tree:
        blank = np.zeros((1, self.settings.view.size, self.settings.view.size, 3), np.float32)
        variables = jax.jit(lambda key: self.backbone.init(key, blank, train=False))(
            self._key("backbone")
        )
        branches = {
            "backbone": variables["params"],
            "batch_stats": variables.get("batch_stats", {}),
        }
        return partition.complete(jax.device_get(branches))

    def session(
        self, class_counts: Sequence[int], own: Examples, earlier: Sequence[Examples] = ()
    ) -> Session:
        index, frozen = len(class_counts) - 1, self.settings.backbone.frozen

        def squared_gradients(params: Tree, stage: Stage, max_batches: int) -> Tree:
            trainer = self.trainer(params, stage, index, 0, Observer())
            return trainer.squared_gradients(params, max_batches)

        return Session(
            class_counts=tuple(class_counts),
            examples=own,
            earlier=tuple(earlier) if self.method.needs_old_data else (),
            features=self._reader(self.extractor, own, index),
            squared_gradients=squared_gradients,
            backbone=self.backbone,
            layers=() if frozen else tuple(self._shapes[1]["params"]),
            loader=self.loader,
            feature_shape=self.feature_shape,
            training=self.settings.train,
            key=self._key("session", index),
        )

    def _reader(self, extractor: Extractor, own: Examples, index: int) -> Extract:
        frozen = self.settings.backbone.frozen

        def features(
            params: Tree, examples: Examples | None = None, *, augment: bool = False
        ) -> FeatureStream:
            examples = own if examples is None else examples
            # Otherwise they will change, or nothing will ask for them again.
            if frozen and (
                index
                or self.settings.train.epochs
                or self.method is not self.head
                or not self.head.stands_alone
            ):
                batches = extractor.cached(params, examples).batches(self.scoring_batch)
            else:
                seed = self._seed("shots", index) if augment and not frozen else None
                batches = extractor.stream(params, examples, seed)
            start = 0
            for batch in batches:
                yield batch, examples.labels[start : start + len(batch.pooled)]
                start += len(batch.pooled)

        return features

    def _for_method(self, session: Session) -> Session:
        """Never with mirrored features, so that the head has no say in what is trained."""
        if not self.settings.mirrors:
            return session
        return replace(
            session, features=self._reader(self._unmirrored, session.examples, session.index)
        )

    def learn(
        self, params: Tree, session: Session, observer: Observer | None = None, stages_done: int = 0
    ) -> Tree:
        """The parameters after `session`: the method trains, then the head enrols."""
        with self.extractor.temporary():
            params = self._train(
                params, self._for_method(session), observer or Observer(), stages_done
            )
            return self.conclude(params, session)

    def _train(self, params: Tree, session: Session, observer: Observer, stages_done: int) -> Tree:
        params = params | {"method": jax.device_get(self.method.begin(params, session))}
        stages = self.method.stages(params, session)
        if resumed := observer.resume() if stages else None:
            params = partition.complete(resumed.params)
        for number, stage in enumerate(stages):
            if stage.training.epochs and number >= (resumed.stage if resumed else stages_done):
                trainer = self.trainer(params, stage, session.index, number, observer)
                params = trainer.run(
                    params, resumed if resumed and resumed.stage == number else None
                )
        return params

    def conclude(self, params: Tree, session: Session) -> Tree:
        finished = self.method.finish(params, self._for_method(session))
        return self.enrol(params | {"method": finished}, session)

    def enrol(self, params: Tree, session: Session) -> Tree:
        params = jax.tree.map(np.asarray, params | {"head": self.head.enrol(params, session)})
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params["head"])):
            raise UserError(
                f"Session {session.index} left weights that are not finite in the head "
                f"{self.settings.head!r}. Lower its learning rate."
            )
        return params

    def trainer(
        self, params: Tree, stage: Stage, session: int, number: int, observer: Observer
    ) -> Trainer:
        cached = None
        if self.settings.backbone.frozen:
            kept = tuple(path for path in stage.trainable if path.split("/")[0] != "backbone")
            stage, cached = (
                replace(stage, trainable=kept),
                self.extractor.cached(params, stage.examples),
            )
        precision = stage.training.precision
        halved = precision == "bfloat16" or (precision == "auto" and devices.accelerated())
        return Trainer(
            stage=stage,
            number=number,
            backbone=self.backbone.clone(
                axis_name=devices.AXIS, dtype=jnp.bfloat16 if halved else jnp.float32
            ),
            backbone_rate=self.settings.backbone.rate_factor if stage.slows_backbone else 1,
            loader=self.loader,
            cached=cached,
            seed=self._seed("stage", session, number),
            observer=observer,
        )

    def scores(
        self, params: Tree, read: Callable[[Extractor, Tree], Iterable[Features]]
    ) -> Iterator[dict[str, Float[np.ndarray, "B C"]]]:
        """The head's scores, for what `read` gives: batches of at most `scoring_batch` images."""
        head, others = devices.place(params["head"]), self.head.other_backbones(params)
        streams = {
            name: iter(read(self._siblings[name], params | {"backbone": weights}))
            for name, weights in others.items()
            if not self.settings.backbone.frozen  # Then they are all the same network.
        }
        for batch in read(self.extractor, params):
            more = {name: next(streams[name]) if streams else batch for name in others}
            yield self._score(head, (batch, more))

    def _seed(self, purpose: str, *position: int) -> int:
        return int(generator(self.settings.seed, purpose, *position).integers(2**31))

    def _key(self, purpose: str, *position: int) -> jax.Array:
        return jax.random.key(self._seed(purpose, *position))
