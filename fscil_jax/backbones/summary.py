"""A backbone's layers and shapes, found without computing anything."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fscil_jax.backbones.base import Backbone, Features
from fscil_jax.core.errors import UserError
from fscil_jax.core.trees import Tree


class _Trace(NamedTuple):
    layers: tuple[str, ...]
    output: Any
    variables: Tree
    drops_residuals: bool


@dataclass(frozen=True)
class Summary:
    backbone: Backbone
    image_size: int
    _until: dict[str, _Trace] = field(default_factory=dict, compare=False, repr=False)

    @property
    def layers(self) -> tuple[str, ...]:
        return self._whole.layers

    @property
    def blendable_layers(self) -> tuple[str, ...]:
        """The backbone's, unless a subclass has added later layers."""
        stage = tuple(self.backbone.blendable_layers)
        return stage if self.layers[-len(stage) :] == stage else ()

    @property
    def features(self) -> Features:
        """The shapes for one image."""
        return self._whole.output

    @property
    def variables(self) -> Tree:
        return self._whole.variables

    @property
    def drops_residuals(self) -> bool:
        return self._whole.drops_residuals

    def check(self) -> None:
        """Refuse a backbone that cannot take these images, or that gives no `Features`."""
        _ = self._whole

    def before_last(self, blocks: int) -> str | None:
        """The layer that comes before the last so many, if there is one."""
        return self.layers[-blocks - 1] if blocks < len(self.layers) else None

    def parameters_after(self, layer: str | None) -> tuple[str, ...]:
        """The keys of the `backbone` branch that belong to later layers: all, if there is none."""
        if layer and layer not in self._until:
            self._until[layer] = self._traced(layer)
        earlier = self._until[layer].variables.get("params", {}) if layer else {}
        return tuple(name for name in self.variables["params"] if name not in earlier)

    @cached_property
    def _whole(self) -> _Trace:
        trace = self._traced(None)
        names, features = trace.layers, trace.output
        kind = type(self.backbone).__name__
        if len(set(names)) < len(names):
            raise UserError(f"The layers of {kind} need different names: {', '.join(names)}.")
        shapes = [part.shape for part in features] if isinstance(features, Features) else []
        if [len(shape) for shape in shapes] != [3, 2]:
            raise UserError(
                f"{kind}.to_features must return Features(patches [B, n, d], pooled [B, e]), "
                f"not {shapes or type(features).__name__}."
            )
        return trace

    def _traced(self, until: str | None) -> _Trace:
        names: list[str] = []
        residuals: list[float] = []

        def initialise(images: jax.Array) -> tuple[Any, Tree]:
            output, variables = self.backbone.init_with_output(
                jax.random.key(0), images, False, until=until, mutable=True
            )
            variables = dict(variables)
            sown = variables.pop("intermediates")
            names.extend(sown["layer_names"])
            residuals.extend(sown.get("residual_depths", ()))
            return output, variables

        blank = jax.ShapeDtypeStruct((1, self.image_size, self.image_size, 3), jnp.float32)
        output, variables = jax.eval_shape(initialise, blank)
        return _Trace(tuple(names), output, variables, bool(residuals))
