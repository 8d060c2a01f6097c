"""The backbone under a method's `embed`: all that a model compiles and caches, its head aside."""

from collections import defaultdict
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp

from fscil_jax import backbones
from fscil_jax.backbones import Architecture
from fscil_jax.backbones.summary import Summary
from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError
from fscil_jax.data.cache import RowCache
from fscil_jax.data.pipeline import Loader
from fscil_jax.interface import Network, Tree
from fscil_jax.interface.network import Embed, blended, mirrored
from fscil_jax.training import memory, partition
from fscil_jax.training.features import Extractor


class Embedder:
    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        method, self.backbone = settings.chosen_method, backbones.build(architecture)
        if not isinstance(self.backbone, method.backbone_type):
            raise UserError(
                f"The method {settings.method!r} needs a backbone that is a "
                f"{method.backbone_type.__name__}, and {settings.backbone.name!r} is not."
            )
        self.summary = Summary(self.backbone, settings.view.size)
        self.loader = Loader(settings.view, settings.data.workers)
        self.cache = RowCache(settings.data.cache_mb * 2**20, settings.data.temporary_mb * 2**20)
        own_paths = method.embeds_with if method.has_own_embed else ()
        self.paths = "backbone", "batch_stats", *own_paths
        common = self.paths, Network(self.backbone, self.summary), self.loader, self.cache
        self._extractors = {
            ways: Extractor(_averaged(method.embed, *ways), *common)
            for ways in product((False, True), repeat=2)
        }
        self.plain = self._extractors[False, False]
        self._siblings: dict[Extractor, dict[str, Extractor]] = {
            extractor: defaultdict(extractor.sibling) for extractor in self._extractors.values()
        }

    @staticmethod
    def key(settings: Settings, architecture: Architecture) -> tuple[Any, ...]:
        """Equal for runs that can share one, such as those that differ in their head or seeds."""
        own = settings.chosen_method if settings.chosen_method.has_own_embed else None
        return architecture, settings.data, settings.view, settings.backbone, own

    def for_head(self, settings: Settings) -> Extractor:
        return self._extractors[settings.mirrors, settings.blends]

    def sibling(self, extractor: Extractor, name: str) -> Extractor:
        """For the weights that a head's `other_backbones` gives this name."""
        return self._siblings[extractor][name]

    def random_params(self, key: jax.Array) -> Tree:
        shape = 1, self.summary.image_size, self.summary.image_size, 3
        memory.check_fits("The backbone", memory.size_of(self.summary.variables))
        variables = jax.jit(lambda key: self.backbone.init(key, jnp.zeros(shape), train=False))(key)
        branches = {
            "backbone": variables["params"],
            "batch_stats": variables.get("batch_stats", {}),
        }
        return partition.complete(jax.device_get(branches))


def embed_for_head(settings: Settings) -> Embed:
    return _averaged(settings.chosen_method.embed, settings.mirrors, settings.blends)


def _averaged(embed: Embed, mirrors: bool, blends: bool) -> Embed:
    embed = blended(embed) if blends else embed
    return mirrored(embed) if mirrors else embed
