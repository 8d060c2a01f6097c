"""Texts in the space of a backbone's pooled features, by CLIP's or SigLIP's text tower.

A tower is read from `backbone.weights` when it is first needed. No checkpoint holds it.
"""

import string
from collections.abc import Sequence
from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tokenizers import Tokenizer

from fscil_jax.backbones import Architecture
from fscil_jax.backbones.transformers import NO_DROPS, Block, layer_norm
from fscil_jax.backbones.weights import matching, paired, transformers
from fscil_jax.backbones.weights.repository import Repository, repositories
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError

_BATCH = 8  # One name pays for a whole batch, and on a CPU larger ones are no faster.
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def has_tower(architecture: Architecture) -> bool:
    return _with_tower(architecture) is not None


def text_columns(architecture: Architecture) -> slice:
    """The columns of `Features.pooled` that share the texts' space."""
    if architecture.get("family") != "joined":
        return slice(None)
    index, widths = _with_tower(architecture) or 0, architecture["widths"]
    return slice(sum(widths[:index]), sum(widths[: index + 1]))


def embed(
    architecture: Architecture, weights: str, revision: str | None, texts: Sequence[str]
) -> Float[np.ndarray, "k e"]:
    """A unit row for each text. One that is too long for the tower loses its end."""
    if (index := _with_tower(architecture)) is None:
        raise UserError("This backbone has no text tower. siglip_base and clip_base have one.")
    members, sources = _members(architecture), repositories(weights, revision)
    if len(sources) != len(members):
        raise UserError(f"The text tower is read from {weights}, which is no longer there.")
    width = members[index].get("projection", members[index]["width"])
    return _reader(sources[index], width).embed(texts)


def _members(architecture: Architecture) -> list[Architecture]:
    return architecture["members"] if architecture.get("family") == "joined" else [architecture]


def _with_tower(architecture: Architecture) -> int | None:
    """The place of the first member that has a text tower."""
    families = enumerate(member.get("family") for member in _members(architecture))
    return next((index for index, family in families if family in paired.FAMILIES), None)


class TextTower(nn.Module, kw_only=True):
    """CLIP's is `causal`, and is read at a text's end. SigLIP's is read at the padding's end."""

    vocabulary: int
    length: int
    width: int
    depth: int
    heads: int
    hidden: int
    epsilon: float
    activation: str
    causal: bool
    projection: int

    @nn.compact
    def __call__(self, ids: Int[Array, "k n"], lengths: Int[Array, " k"]) -> Float[Array, "k e"]:
        x = nn.Embed(self.vocabulary, self.width, name="words")(ids)
        x += nn.Embed(self.length, self.width, name="places").embedding[None]
        for number in range(1, self.depth + 1):
            x = Block(
                self.heads,
                self.hidden,
                self.epsilon,
                NO_DROPS,
                activation=self.activation,
                causal=self.causal,
                name=f"block{number}",
            )(x)
        x = x[jnp.arange(len(x)), lengths - 1] if self.causal else x[:, -1]
        x = layer_norm(self.epsilon, jnp.float32)(name="norm")(x)
        x = nn.Dense(self.projection, use_bias=not self.causal, name="projection")(x)
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)


class _Reader:
    """A tower with its weights and its tokenizer. It embeds each text once."""

    def __init__(self, repository: Repository, width: int) -> None:
        source, config = repository.source, repository.json("config.json")
        if config.get("model_type") not in paired.FAMILIES:
            raise UserError(f"{source} no longer holds the model that has this run's text tower.")
        self._tower = tower = TextTower(**paired.text_fields(config), projection=width)
        self._options = repository.json("tokenizer_config.json")
        self._tokenizer = self._padding_tokenizer(repository)
        blank = jax.eval_shape(tower.init, jax.random.key(0), *self._tokenised([""]))
        tensors = paired.renamed(repository.tensors(paired.TEXT_TENSORS))
        params, _ = transformers.fitted(matching.shapes_of(blank), tensors, source)
        self._variables = jax.device_put({"params": params["backbone"]})
        self._apply = jax.jit(tower.apply)
        self._rows: dict[str, np.ndarray] = {}

    def embed(self, texts: Sequence[str]) -> Float[np.ndarray, "k e"]:
        new = [text for text in dict.fromkeys(texts) if text not in self._rows]
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            tokens = self._tokenised(batch + [""] * (_BATCH - len(batch)))
            with jax.default_matmul_precision("highest"):  # As for the images' features.
                rows = np.asarray(self._apply(self._variables, *tokens))
            self._rows.update(zip(batch, rows, strict=False))
        found = np.array([self._rows[text] for text in texts], np.float32)
        return found.reshape(len(texts), self._tower.projection)

    def _padding_tokenizer(self, repository: Repository) -> Tokenizer:
        file = repository.file("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # It raises nothing narrower.
            raise UserError(f"Cannot read {file}: {error}.") from error
        pad = self._options.get("pad_token") or "</s>"
        pad_id = tokenizer.token_to_id(pad if isinstance(pad, str) else pad["content"])
        tokenizer.enable_padding(pad_id=pad_id or 0, length=self._tower.length)
        tokenizer.enable_truncation(self._tower.length)
        return tokenizer

    def _tokenised(self, texts: list[str]) -> tuple[Int[np.ndarray, "k n"], Int[np.ndarray, " k"]]:
        if self._options.get("do_lower_case"):
            texts = [text.lower() for text in texts]
        # `transformers` drops all punctuation, while this one's tokenizer.json keeps "/<>".
        if self._options.get("tokenizer_class") == "SiglipTokenizer":
            texts = [text.translate(_NO_PUNCTUATION) for text in texts]
        encoded = [self._tokenizer.encode(text) for text in texts]
        for text, tokens in zip(texts, encoded, strict=True):
            if tokens.overflowing:
                warn(f"Only the first {len(tokens)} tokens of {text[:40]!r}... are read.")
        lengths = [sum(tokens.attention_mask) for tokens in encoded]
        return np.array([tokens.ids for tokens in encoded]), np.array(lengths)


_reader = cache(_Reader)
