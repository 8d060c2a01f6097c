"""Vision transformers, to be given pretrained weights. They have no dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fscil_jax.backbones.base import Backbone, Drop, Features, Images, Layers

Tokens = Float[Array, "... n d"]
Grid = Float[Array, "B side side d"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # By their names in `transformers`.
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_pytorch_tanh": partial(nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "swiglu": lambda x: nn.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
}
NO_DROPS: tuple[Drop, Drop] = (lambda branch: branch), (lambda branch: branch)


class Block(nn.Module):
    """Attention and then an MLP, each normalised first and added to its input.

    Attributes:
        window: if given, tokens are a square of this side, with a learned bias for each offset.
        layer_scale: DINOv2's learned gain on each branch.
        causal: a token sees no later one.
    """

    heads: int
    hidden: int
    epsilon: float
    drops: tuple[Drop, Drop]
    window: int | None = None
    layer_scale: bool = False
    dtype: Any = jnp.float32
    activation: str = "gelu"
    causal: bool = False

    @nn.compact
    def __call__(self, x: Tokens, apart: Bool[np.ndarray, "windows n n"] | None = None) -> Tokens:
        x = x.astype(jnp.float32)  # The residual sums, as under PyTorch's autocast.
        y = layer_norm(self.epsilon, self.dtype)(name="norm1")(x)
        x = x + self.drops[0](self._scaled(self._attend(y, y, apart), "gain1"))
        return x + self.drops[1](self._scaled(self._mlp(x), "gain2"))

    def _mlp(self, x: Tokens) -> Tokens:
        y = layer_norm(self.epsilon, self.dtype)(name="norm2")(x)
        y = ACTIVATIONS[self.activation](nn.Dense(self.hidden, dtype=self.dtype, name="expand")(y))
        return nn.Dense(x.shape[-1], dtype=self.dtype, name="contract")(y)

    def _attend(self, asking: Tokens, x: Tokens, apart: np.ndarray | None = None) -> Tokens:
        dense = partial(nn.Dense, x.shape[-1], dtype=self.dtype)
        query, key, value = (
            dense(name=name)(y).reshape(-1, y.shape[-2], self.heads, y.shape[-1] // self.heads)
            for name, y in (("query", asking), ("key", x), ("value", x))
        )
        bias = None
        if self.window:
            shape = (2 * self.window - 1) ** 2, self.heads
            bias = self.param("offsets", nn.initializers.zeros, shape).T[
                None, :, _offset_indices(self.window)
            ]
            if apart is not None:
                bias = jnp.tile(bias - 100 * apart[:, None], (len(x), 1, 1, 1))
        y = jax.nn.dot_product_attention(query, key, value, bias, is_causal=self.causal)
        return dense(name="output")(y.reshape(asking.shape))

    def _scaled(self, y: Tokens, name: str) -> Tokens:
        return (
            y * self.param(name, nn.initializers.ones, y.shape[-1:]).astype(y.dtype)
            if self.layer_scale
            else y
        )


class AttentionPool(Block):
    """One learned token attends to all the others, and then passes through the MLP."""

    @nn.compact
    def __call__(self, x: Tokens, apart: None = None) -> Tokens:  # type: ignore[override]
        probe = self.param("probe", nn.initializers.zeros, (1, 1, x.shape[-1]))
        y = self._attend(jnp.repeat(probe, len(x), axis=0), x).astype(jnp.float32)
        return y + self._mlp(y)


class ViT(Backbone, kw_only=True):
    """ViT and DINOv2. The patches are its patch tokens, and the pooled feature its class token.

    Attributes:
        class_tokens: how many tokens come before the patches.
    """

    width: int
    depth: int
    heads: int
    hidden: int
    patch: int
    epsilon: float
    layer_scale: bool = False
    activation: str = "gelu"
    class_tokens: ClassVar[int] = 1
    has_class_token = True
    float32_between_layers = True

    @property
    def patch_width(self) -> int:
        return self.width

    def build_layers(self, train: bool) -> Layers:
        yield "embed", self._tokens
        for number in range(1, self.depth + 1):
            name, drops = f"block{number}", _drops(self, train, number / self.depth)
            yield name, self._block(Block, drops, name)

    def to_features(self, x: Tokens) -> Features:
        x = layer_norm(self.epsilon, jnp.float32)(name="norm")(x)
        return Features(x[:, self.class_tokens :], self._pooled(x))

    def _tokens(self, images: Images, use_bias: bool = True) -> Tokens:
        x = _embed(images, self.patch, self.width, use_bias).reshape(len(images), -1, self.width)
        if self.class_tokens:
            token = self.param("class_token", nn.initializers.zeros, (1, 1, self.width))
            x = jnp.concatenate([jnp.repeat(token, len(x), axis=0), x], axis=1)
        return x + self.param("positions", nn.initializers.zeros, (1, *x.shape[1:]))

    def _block(self, kind: type[Block], drops: tuple[Drop, Drop], name: str) -> Block:
        return kind(
            self.heads,
            self.hidden,
            self.epsilon,
            drops,
            layer_scale=self.layer_scale,
            dtype=self.dtype,
            activation=self.activation,
            name=name,
        )

    def _pooled(self, x: Tokens) -> Float[Array, "B e"]:
        return x[:, 0]


class Clip(ViT, kw_only=True):
    """CLIP's image tower. It projects its class token into the space that it shares with text."""

    projection: int

    def _tokens(self, images: Images, use_bias: bool = False) -> Tokens:
        norm = layer_norm(self.epsilon, jnp.float32)(name="embed_norm")
        return norm(super()._tokens(images, use_bias))

    def _pooled(self, x: Tokens) -> Float[Array, "B e"]:
        return nn.Dense(self.projection, use_bias=False, name="projection")(x[:, 0])


class Siglip(ViT, kw_only=True):
    """SigLIP's image tower. It pools by attention, into the space that it shares with text."""

    class_tokens = 0

    def _pooled(self, x: Tokens) -> Float[Array, "B e"]:
        return self._block(AttentionPool, NO_DROPS, "pool")(x)[:, 0]


class Swin(Backbone, kw_only=True):
    """Attention within windows, which every second block shifts by half (Liu et al. 2021)."""

    width: int
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    expansion: float
    patch: int
    window: int
    epsilon: float
    float32_between_layers = True

    def build_layers(self, train: bool) -> Layers:
        fixed_norm = layer_norm(1e-5, self.dtype)

        def attend(stage: int, number: int, block: Block, x: Grid) -> Grid:
            shift = self.window // 2 if number % 2 == 0 and x.shape[1] > self.window else 0
            x = _within_windows(block, x, self.window, shift)
            if number < self.depths[stage - 1] or stage == len(self.depths):
                return x
            x = jnp.concatenate([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], axis=-1)
            merge = nn.Dense(
                x.shape[-1] // 2, use_bias=False, dtype=self.dtype, name=f"stage{stage}_merge"
            )
            return merge(fixed_norm(name=f"stage{stage}_norm")(x))

        yield "embed", lambda x: fixed_norm(name="embed_norm")(_embed(x, self.patch, self.width))
        for stage, (depth, heads) in enumerate(zip(self.depths, self.heads, strict=True), start=1):
            hidden = int(self.expansion * self.width * 2 ** (stage - 1))
            for number in range(1, depth + 1):
                name = f"stage{stage}_block{number}"
                drops = _drops(
                    self, train, (sum(self.depths[: stage - 1]) + number) / sum(self.depths)
                )
                block = Block(
                    heads, hidden, self.epsilon, drops, self.window, dtype=self.dtype, name=name
                )
                yield name, partial(attend, stage, number, block)

    def to_features(self, x: Grid) -> Features:
        return Features.of_map(layer_norm(self.epsilon, jnp.float32)(name="norm")(x))


def _drops(backbone: Backbone, train: bool, depth: float) -> tuple[Drop, Drop]:
    return backbone.residual_drop(train, depth), backbone.residual_drop(train, depth)


def layer_norm(epsilon: float, dtype: jnp.dtype) -> Callable[..., nn.LayerNorm]:
    # The fast variance cancels badly on the huge activations that pretrained ViTs have.
    return partial(nn.LayerNorm, epsilon=epsilon, dtype=dtype, use_fast_variance=False)


def _embed(images: Images, patch: int, width: int, use_bias: bool = True) -> Grid:
    """Each whole square of pixels through one linear map."""
    side = images.shape[1] // patch
    tiles = _tiles(images[:, : side * patch, : side * patch], patch)
    linear = nn.Dense(width, use_bias, dtype=images.dtype, name="embed")
    return linear(tiles.reshape(len(images), side, side, -1))


def _tiles(x: Grid | np.ndarray, size: int) -> Any:
    """`[B, side, side, d]` to `[B, tiles, size * size, d]`, of the same kind of array."""
    across = x.shape[1] // size
    return (
        x.reshape(len(x), across, size, across, size, -1)
        .swapaxes(2, 3)
        .reshape(len(x), across**2, size**2, -1)
    )


def _within_windows(block: Block, x: Grid, window: int, shift: int) -> Grid:
    across, apart = x.shape[1] // window, None
    if shift:
        # Rolling brings opposite edges into one window. They must not attend to each other.
        wrapped = np.arange(x.shape[1]) >= x.shape[1] - shift
        region = _tiles((2 * wrapped[:, None] + wrapped)[None, ..., None], window)[0]
        apart = region != region.swapaxes(1, 2)
    y = block(_tiles(jnp.roll(x, -shift, axis=(1, 2)), window), apart)
    y = y.reshape(len(x), across, across, window, window, -1).swapaxes(2, 3).reshape(x.shape)
    return jnp.roll(y, shift, axis=(1, 2))


def _offset_indices(window: int) -> Int[np.ndarray, "n n"]:
    rows, columns = (
        axis[:, None] - axis + window - 1 for axis in np.divmod(np.arange(window**2), window)
    )
    return rows * (2 * window - 1) + columns
