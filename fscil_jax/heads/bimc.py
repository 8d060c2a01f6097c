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
from fscil_jax.interface.text_head import refuse_name_alone
from fscil_jax.scores.names import centres_of, suits, with_names_alone
from fscil_jax.scores.pooled import cosine
from fscil_jax.scores.transforms import normalise


class Bimc(TextHead):
    """A class has a row of `texts`, of `means` and of `weights`, and says whether it `is_novel`.

    A class with only a name takes no image from one that is not fittingly `named`.
    """

    reads = ("pooled",)
    class_tables = ("texts", "means", "is_novel", "weights", "named")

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
        words, pictured = (texts.names + texts.described) / 2, session.counts > 0
        base = {"means": means, "centres": centres_of(means[pictured], words[pictured])}
        head = params["head"] if session.index else {"base": base}
        rows = {"texts": words, "means": means, "is_novel": np.full(len(means), session.index > 0)}
        head = tables.appended(head, self._completed(rows, session.counts, head["base"]))
        if not pictured.all() and self.strands_a_name(head):
            refuse_name_alone(session)
        return head

    def strands_a_name(self, head: Tree) -> bool:
        has_images = np.any(head["means"], axis=1)
        return 0 < has_images.sum() < len(has_images) and not (has_images & head["named"]).any()

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        rows = {name: pair[name][:1] for name in ("texts", "is_novel")}
        rows["means"] = tables.mean_row(pair["means"], counts)[None]
        rows = self._completed(rows, counts.sum(keepdims=True), pair["base"])
        return {name: table[0] for name, table in rows.items()}

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        mixed, text = (cosine(features.pooled, head[name]) for name in ("weights", "texts"))
        has_images = jnp.abs(head["means"]).max(axis=1) > 0
        to_beat = jnp.where(head["named"][None], text, 1)
        return {
            "mixed": with_names_alone(mixed, to_beat, has_images),
            "text": text,
            "prototype": cosine(features.pooled, head["means"]),
        }

    def _completed(self, rows: Tree, counts: np.ndarray, base: Tree) -> Tree:
        means, texts = rows["means"], rows["texts"]
        shares = kinship(means, base["means"], self.session_sharpness)
        moved = shifted(means, base["means"], shares, self.session_shift)
        prototypes = np.asarray(normalise(np.where(rows["is_novel"][:, None], moved, means)))
        return rows | {
            "weights": self.text_weight * texts + (1 - self.text_weight) * prototypes,
            "named": suits(means, texts, counts, base["centres"]),
        }
