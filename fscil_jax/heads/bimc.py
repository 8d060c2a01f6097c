"""BiMC (Chen et al., CVPR 2025), without its ensemble: a class is its words mixed with its images.

The score is `cos(f, beta (t + g) / 2 + (1 - beta) v)`. `t` is a class's name, `g` its descriptions,
and `v` the direction of its images' mean unit feature. A novel `v` is shifted as in TEEN.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.core.options import HeadField, Proportion, SessionField
from fscil_jax.heads.teen import kinship, shifted
from fscil_jax.interface import Session, TextHead, Tree, tables
from fscil_jax.scores.names import with_names_alone
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise


class Bimc(TextHead):
    """A class has a row of `texts`, of `means` and of `weights`, and says whether it `is_novel`."""

    reads = ("pooled",)
    class_tables = ("texts", "means", "is_novel", "weights")

    text_weight: HeadField[Proportion] = 0.65
    """The words' share `beta` of a class. The authors take 0.3 on CUB."""
    session_shift: SessionField[Proportion] = 0.1
    """How far a novel prototype moves towards similar base ones."""
    session_sharpness: SessionField[PositiveFloat] = 16.0
    """The sharpness of the softmax over base classes."""

    @property
    def headline(self) -> str:
        return "mixed"

    def enrol(self, params: Tree, session: Session) -> Tree:
        texts = session.texts()
        assert texts
        pooled, sums = session.pooled(params), np.zeros(texts.names.shape)
        unit = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        np.add.at(sums, session.examples.labels - session.old_classes, unit)
        means = (sums / session.counts.clip(1)[:, None]).astype(np.float32)
        head = params["head"] if session.index else {"base": {"means": means}}
        rows = {
            "texts": (texts.names + texts.described) / 2,
            "means": means,
            "is_novel": np.full(len(means), session.index > 0),
        }
        return tables.appended(head, rows | {"weights": self._weights(rows, head["base"]["means"])})

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        rows = {name: pair[name][:1] for name in ("texts", "is_novel")}
        rows["means"] = tables.mean_row(pair["means"], counts)[None]
        rows["weights"] = self._weights(rows, pair["base"]["means"])
        return {name: table[0] for name, table in rows.items()}

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        mixed, text = (cosine(features.pooled, head[name]) for name in ("weights", "texts"))
        has_images = jnp.abs(head["means"]).max(axis=1) > 0
        return {
            "mixed": with_names_alone(mixed, text, has_images),
            "text": text,
            "prototype": cosine(features.pooled, head["means"]),
        }

    def _weights(self, rows: Tree, base: Float[np.ndarray, "base d"]) -> Float[np.ndarray, "C d"]:
        means = rows["means"]
        moved = shifted(
            means, base, kinship(means, base, self.session_sharpness), self.session_shift
        )
        prototypes = np.asarray(normalise(np.where(rows["is_novel"][:, None], moved, means)))
        return self.text_weight * rows["texts"] + (1 - self.text_weight) * prototypes
