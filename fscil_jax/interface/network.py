"""The backbone, as a method calls it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, PRNGKeyArray

from fscil_jax.backbones import Backbone, Features, Images
from fscil_jax.backbones.summary import Summary
from fscil_jax.core.errors import UserError, unknown
from fscil_jax.core.trees import Tree

Keys = dict[str, PRNGKeyArray]
Wrapper = Callable[[str, Callable[[Array], Array], Array], Array]


@dataclass
class Network:
    """The backbone, as a method calls it: `net(params, images)` gives `Features`.

    In a stage it trains: batch norm uses the whole batch's statistics, over all devices, and each
    pass updates the running ones. For other weights, pass `params | {"backbone": weights}`.

    Attributes:
        training: Whether a call that names no mode trains.
        fixed_until: The last of the layers that never leave inference mode.
        rematerialise: Whether a gradient computes each layer again, instead of storing its values.
        statistics: The running statistics, as this step's passes have left them.
    """

    backbone: Backbone
    summary: Summary
    training: bool = False
    key: PRNGKeyArray | None = None
    fixed_until: str | None = None
    rematerialise: bool = False
    statistics: Tree | None = None
    _passes: int = 0

    @property
    def layers(self) -> tuple[str, ...]:
        """These are the layers' names, in order.

        They are `layer1` to `layer5` in `convnet5`; `stem`, `stage1_block1` and so on in ResNet-18
        and ResNet-20; `block1` to `block4` in ResNet-12; `embed`, `block1` and so on in a ViT; and
        `embed`, `stage1_block1` and so on in Swin.
        """
        return self.summary.layers

    def __call__(
        self,
        params: Tree,
        x: Array,
        *,
        after: str | None = None,
        until: str | None = None,
        train: bool | None = None,
        remember: bool = True,
    ) -> Any:
        """Give the `Features` of normalised images.

        Args:
            params: Its `backbone` and `batch_stats` branches are read.
            x: The images, or the output of the layer that `after` names.
            after: A layer's name. The pass starts after it.
            until: A layer's name. The pass stops there, and gives that layer's output.
            train: False runs this pass in inference mode.
            remember: False leaves the running statistics as they are.
        """
        start, stop = self._depth(after, 0), self._depth(until, math.inf)
        fixed = self._depth(self.fixed_until, 0)
        if start >= stop:
            raise UserError(f"The layer {until!r} does not come after {after!r}.")
        if not (self.training if train is None else train) or stop <= fixed:
            return self._pass(params["backbone"], params["batch_stats"], x, after, until, None)[0]
        if start < fixed:
            x, after = self(params, x, after=after, until=self.fixed_until), self.fixed_until
        statistics = self.statistics or params["batch_stats"]
        y, statistics = self._pass(params["backbone"], statistics, x, after, until, self._keys())
        if remember:
            self.statistics = statistics
        return y

    @contextmanager
    def wrapping(self, wrapper: Wrapper) -> Iterator[None]:
        """Within this context, each Flax module gives `wrapper(path, call, x)`, not `call(x)`.

        A `path` is like `"block3/norm2"`. Use it for adapters, or to read a layer's input.
        """

        def intercept(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
            if context.method_name != "__call__" or not context.module.path or not arguments:
                return call(*arguments, **keywords)
            path, (x, *others) = "/".join(context.module.path), arguments
            return wrapper(path, lambda x: call(x, *others, **keywords), x)

        with nn.intercept_methods(intercept):
            yield

    def _pass(
        self,
        weights: Tree,
        statistics: Tree,
        x: Any,
        after: str | None,
        until: str | None,
        keys: Keys | None,
    ) -> tuple[Any, Tree]:
        """It trains if given `keys`."""

        def through(
            first: str | None, last: str | None, weights: Tree, statistics: Tree, x: Any
        ) -> tuple[Any, Tree]:
            variables = {"params": weights, "batch_stats": statistics}
            y, updated = self.backbone.apply(
                variables, x, keys is not None, first, last, mutable=["batch_stats"], rngs=keys
            )
            return y, updated.get("batch_stats", statistics)

        if not self.rematerialise:
            return through(after, until, weights, statistics, x)
        between = self.layers[
            int(self._depth(after, 0)) : int(self._depth(until, len(self.layers))) - 1
        ]
        for first, last in pairwise((after, *between, until)):
            x, statistics = jax.checkpoint(partial(through, first, last))(weights, statistics, x)
        return x, statistics

    def _depth(self, layer: str | None, otherwise: float) -> float:
        if layer is not None and layer not in self.layers:
            raise unknown("layer", layer, self.layers)
        return otherwise if layer is None else self.layers.index(layer) + 1

    def _keys(self) -> Keys:
        if self.key is None:
            return {}
        self._passes += 1
        shared, axis = jax.random.fold_in(self.key, self._passes), self.backbone.axis_name
        own = jax.random.fold_in(shared, 1 + (jax.lax.axis_index(axis) if axis else 0))
        return {"rows": shared, "dropout": own}


Embed = Callable[[Tree, Network, Images], Features]


def averaged(embed: Embed, mirrors: bool, blends: bool) -> Embed:
    embed = blended(embed) if blends else embed
    return mirrored(embed) if mirrors else embed


def mirrored(embed: Embed) -> Embed:
    """The mean of an image's features and its mirror image's, place by place."""

    def both(params: Tree, net: Network, images: Images) -> Features:
        return embed(params, net, images).with_mirrored(embed(params, net, images[:, :, ::-1]))

    return both


def blended(embed: Embed) -> Embed:
    """Each whole pass gives the mean of the last stage's maps, in place of the last one."""
    return lambda params, net, images: embed(params, _Blending(**vars(net)), images)


class _Blending(Network):
    def __call__(
        self,
        params: Tree,
        x: Array,
        *,
        after: str | None = None,
        until: str | None = None,
        **mode: Any,
    ) -> Any:
        run, stage = super().__call__, self.summary.blendable_layers
        if after or until or not stage:
            return run(params, x, after=after, until=until, **mode)
        total: Any = 0
        for first, last in pairwise((None, *stage)):
            x = run(params, x, after=first, until=last, **mode)
            total += x
        return run(params, total / len(stage), after=stage[-1], **mode)
