"""Zero-shot CLIP (Radford et al., ICML 2021): a class is its words, and no image teaches it."""

import numpy as np
from jaxtyping import Array, Float

from fscil_jax.backbones import Features
from fscil_jax.interface import Session, TextHead, Tree, tables
from fscil_jax.scores.pooled import cosine


class ZeroShot(TextHead):
    """The score is `cos(f, t + g)`, for a class's name `t` and its descriptions `g`."""

    uses_images = False
    reads = ("pooled",)
    class_tables = ("texts",)

    @property
    def headline(self) -> str:
        return "text"

    def enrol(self, params: Tree, session: Session) -> Tree:
        texts = session.texts()
        assert texts
        return tables.appended(params["head"], {"texts": (texts.names + texts.described) / 2})

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"text": cosine(features.pooled, head["texts"])}

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        return {"texts": pair["texts"][0]}
