"""A backbone, a method and a head, put together. `learning` teaches it, and `scoring` asks it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fscil_jax import backbones
from fscil_jax.backbones import Architecture, Features
from fscil_jax.backbones.summary import Summary
from fscil_jax.config.settings import Settings
from fscil_jax.core import digests
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.core.seeds import generator
from fscil_jax.data.cache import RowCache
from fscil_jax.data.dataset import Examples
from fscil_jax.data.feature_cache import FeatureCache
from fscil_jax.data.pipeline import Loader
from fscil_jax.interface import Head, Network, Tree
from fscil_jax.interface.head import DescriptorHead
from fscil_jax.learner import contract, feature_keys
from fscil_jax.training import devices, memory, partition
from fscil_jax.training.features import PATCHES, POOLED, Extractor, Reading

SCORED_PER_DEVICE = 64

Scored = Features | Float[Array, "B D"]  # The second is a head's descriptors.


class Model:
    """The parts of a run, compiled. It holds no parameters.

    Args:
        reused: lets runs that differ only in their head or seeds share programs and features.
        classes: any number of classes up to this one is scored by the same program.
        disk: where a frozen backbone's features are shared with other runs. A learner has none, so
            the images that it is given leave no trace.

    Attributes:
        plain: extracts the features that a method sees.
        extractor: extracts those that the head sees, which may be averages of them.
    """

    def __init__(
        self,
        settings: Settings,
        architecture: Architecture,
        reused: LastUsed | None = None,
        *,
        classes: int = 0,
        disk: FeatureCache | None = None,
    ) -> None:
        self.settings, self.architecture, self.classes = settings, architecture, classes
        self.method, self.head = settings.chosen_method, settings.chosen_head
        contract.check_static(self.head)
        reused, embedding = reused or LastUsed(), self.method if self.method.has_own_embed else None
        alike = architecture, settings.data, settings.view, settings.backbone, embedding
        made = partial(_extractor, settings, architecture, disk)
        self.plain = reused.get("extractor", alike, made)
        self.extractor = self.plain.averaging(settings.mirrors, settings.blends)
        self.backbone, self.summary = self.plain.network.backbone, self.plain.network.summary
        self.loader, self.cache = self.plain.loader, self.plain.cache
        self.scoring_batch = SCORED_PER_DEVICE * devices.local_count()
        compiled = partial(devices.data_parallel, partial(_scores, self.head), SCORED_PER_DEVICE)
        self.compiled_scores = reused.get("scores", self.head, compiled)
        self._reused = reused

    @property
    def feature_shape(self) -> tuple[int, int]:
        """The number of patches, and the width of the pooled feature."""
        features = self.summary.features
        return features.patches.shape[1], features.pooled.shape[1]

    @property
    def embedded_shape(self) -> tuple[int, int]:
        """Of the patches that the head sees."""
        _, patches, channels = self.summary.features.patches.shape
        return patches, channels * self.method.maps_side_by_side

    @property
    def describes(self) -> bool:
        """Whether the head's scores read nothing but its descriptors."""
        return type(self.head).scores is DescriptorHead.scores

    def reading(self, params: Tree) -> Reading:
        """All that the head's scores read of an image."""
        if isinstance(self.head, DescriptorHead) and self.describes:
            return self.descriptors(self.head.basis(params["head"]))
        return PATCHES if "patches" in self.head.reads else POOLED

    def descriptors(self, basis: Tree) -> Reading:
        """An image's descriptor takes the place of its patches, as the only one."""
        assert isinstance(self.head, DescriptorHead)
        describe, rows = self.head.describe, self.extractor.batch_size // devices.local_count()
        made = partial(devices.data_parallel, describe, rows)
        compiled = self._reused.get("describe", (describe, rows), made)
        placed = devices.place(basis)
        name = f"descriptors {feature_keys.of_head(self.settings)} {digests.of_arrays(basis)}"
        return Reading(name, lambda features: compiled(placed, features)[:, None])

    def can_keep_patches(self, *some: Examples) -> bool:
        """Whether theirs are kept already, or fit `data.cache_mb` or `data.temporary_mb`."""
        images = sum(len(examples) for examples in some if not self.extractor.holds(examples))
        pooled = self.feature_shape[1] * self.method.maps_side_by_side
        numbers = math.prod(self.embedded_shape) + pooled
        return not images or self.cache.has_room(4 * numbers * images)

    @property
    def features_are_fixed(self) -> bool:
        """Whether an image has the same ones in every session."""
        method = self.method
        return self.settings.backbone.frozen and not (method.has_own_embed or method.rewrites)

    def seed(self, purpose: str, *position: int) -> int:
        return int(generator(self.settings.seed, purpose, *position).integers(2**31))

    def restored(self, stored: Tree) -> Tree:
        params = partition.complete(stored)
        return params | {"head": self.head.upgraded(params["head"])}

    def random_params(self) -> Tree:
        size, train = self.summary.image_size, self.settings.train
        memory.check_fits("The backbone", memory.size_of(self.summary.variables))

        @jax.jit
        def initialise(seed: int) -> Tree:
            blank = jnp.zeros((1, size, size, 3))
            variables = self.backbone.init(jax.random.key(seed), blank, train=False)
            statistics = variables.get("batch_stats", {})
            return {"backbone": variables["params"], "batch_stats": statistics}

        params = partition.complete(jax.device_get(initialise(self.seed("backbone"))))
        if train.zero_residuals and train.epochs:
            for block in params["backbone"].values():
                if "layer2" in block:
                    block["layer2"]["scale"] = np.zeros_like(block["layer2"]["scale"])
        return params


def _extractor(
    settings: Settings, architecture: Architecture, disk: FeatureCache | None
) -> Extractor:
    method, backbone, data = settings.chosen_method, backbones.build(architecture), settings.data
    if not isinstance(backbone, method.backbone_type):
        raise UserError(
            f"The method {settings.method!r} needs a backbone that is a "
            f"{method.backbone_type.__name__}, and {settings.backbone.name!r} is not."
        )
    return Extractor(
        embed=method.embed,
        paths=("backbone", "batch_stats", *(method.embeds_with if method.has_own_embed else ())),
        network=Network(backbone, Summary(backbone, settings.view.size)),
        loader=Loader(settings.view, data.workers),
        cache=RowCache(data.cache_mb * 2**20, data.temporary_mb * 2**20),
        disk=disk if settings.backbone.frozen else None,
        key=feature_keys.of_features(settings, architecture),
    )


def _scores(head: Head, branch: Tree, seen: tuple[Scored, dict[str, Features]]) -> Tree:
    images = len(jax.tree.leaves(seen)[0])
    return contract.scores(head, head_scores(head, branch, *seen), images)


def head_scores(head: Head, branch: Tree, seen: Scored, others: dict[str, Features]) -> Tree:
    if isinstance(seen, Features):
        return head.scores(branch, seen, **others)
    assert isinstance(head, DescriptorHead)
    return head.scores_of(branch, seen)
