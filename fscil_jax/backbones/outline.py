"""A backbone's layers and shapes, found without computing anything."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from fscil_jax.backbones.base import Backbone, Features
from fscil_jax.errors import UserError
from fscil_jax.trees import Tree


@dataclass(frozen=True)
class Outline:
    backbone: Backbone
    image_size: int

    @property
    def layers(self) -> tuple[str, ...]:
        return self._whole[0]

    @property
    def features(self) -> Features:
        """The shapes for one image."""
        return self._whole[1]

    @property
    def variables(self) -> Tree:
        return self._whole[2]

    def check(self) -> None:
        """Refuse a backbone that cannot take these images, or that gives no `Features`."""
        _ = self._whole

    def before_last(self, blocks: int) -> str | None:
        """The layer that comes before the last so many, if there is one."""
        return self.layers[-blocks - 1] if blocks < len(self.layers) else None

    def parameters_after(self, layer: str | None) -> tuple[str, ...]:
        """The keys of the `backbone` branch that belong to later layers: all, if there is none."""
        earlier = self._traced(layer)[2].get("params", {}) if layer else {}
        return tuple(name for name in self.variables["params"] if name not in earlier)

    @cached_property
    def _whole(self) -> tuple[tuple[str, ...], Features, Tree]:
        names, features, variables = self._traced(None)
        kind = type(self.backbone).__name__
        if len(set(names)) < len(names):
            raise UserError(f"The layers of {kind} need different names: {', '.join(names)}.")
        shapes = [part.shape for part in features] if isinstance(features, Features) else []
        if [len(shape) for shape in shapes] != [3, 2] or shapes[0][2] != shapes[1][1]:
            raise UserError(
                f"{kind}.to_features must return Features(patches [B, n, d], pooled [B, d]), "
                f"not {shapes or type(features).__name__}."
            )
        return names, features, variables

    def _traced(self, until: str | None) -> tuple[tuple[str, ...], Any, Tree]:
        names: list[str] = []

        def initialise(images: jax.Array) -> tuple[Any, Tree]:
            output, variables = self.backbone.init_with_output(
                jax.random.key(0), images, False, until=until, mutable=True
            )
            variables = dict(variables)
            names.extend(variables.pop("intermediates")["layer_names"])
            return output, variables

        blank = jax.ShapeDtypeStruct((1, self.image_size, self.image_size, 3), jnp.float32)
        output, variables = jax.eval_shape(initialise, blank)
        return tuple(names), output, variables
