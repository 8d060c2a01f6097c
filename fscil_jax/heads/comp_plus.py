"""The head of `comp_plus`: the whitened score of a class's images, plus the cosine with its name.

docs/composition.md derives it.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import NonNegativeFloat

from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import HeadField
from fscil_jax.heads.whitened import WhitenedHead
from fscil_jax.interface import Session, TextHead, Tree, tables
from fscil_jax.interface.text_head import refuse_name_alone
from fscil_jax.scores.attribution import Terms
from fscil_jax.scores.names import centres_of, need, trust
from fscil_jax.scores.transforms import normalise


class CompPlusHead(WhitenedHead, TextHead):
    """With a text tower, a class also has a row of `texts`, and the `trust` placed in it.

    `naming` then holds the base classes' `centres`, by which a name is judged, and their `need`.
    """

    needs_names = False
    class_tables = (*WhitenedHead.class_tables, "texts", "trust")

    name_weight: HeadField[NonNegativeFloat] = 6.0
    """The greatest weight of a class's name, if there is a text tower. 0 uses no name."""

    @property
    def uses_names(self) -> bool:
        return self.name_weight > 0

    def enrol(self, params: Tree, session: Session) -> Tree:
        head, pictured = params["head"], session.counts > 0
        uses_names = "texts" in head if session.index else self.uses_names
        texts = session.texts() if uses_names and session.backbone.has_class_token else None
        if not (pictured.all() or session.index):
            raise UserError(
                "comp_plus needs images of every class of the first session. For names alone, use "
                "head=zero_shot or bimc."
            )
        if not (pictured.all() or ("texts" in head and _has_both(head).any())):
            refuse_name_alone(session)
        if pictured.any():
            head = super().enrol(params, session)
        if texts is None or (session.index == 0 and texts.named.sum() < 2):
            return head
        named, trusted = texts.named, texts.named.astype(np.float32)
        rows = np.asarray(normalise(texts.names + texts.described)) * named[:, None]
        if pictured.any():
            new = {name: head[name][session.old_classes :] for name in ("weights", "lengths")}
            counts = session.counts[pictured]
            means = _pooled(self.means(head | new, counts), rows) / self.token_weight
            if session.index == 0:
                head["naming"] = {
                    "centres": centres_of(means[named], rows[named]),
                    "need": np.array(need(means, counts), np.float32),
                }
            trusted[pictured] *= trust(means, rows[pictured], counts, head["naming"]["centres"])
        # A class without images gets zeros, after the classes that come before it.
        gaps = session.old_classes + np.cumsum(pictured)[~pictured]
        filled = {name: np.insert(head[name], gaps, 0, 0) for name in WhitenedHead.class_tables}
        return tables.appended(head | filled, {"texts": rows, "trust": trusted})

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        if not counts[0]:
            return {name: pair[name][1] for name in self.class_tables}
        row = super().merged(pair, counts)
        if "texts" in pair:
            whole, text = pair | {name: row[name][None] for name in row}, pair["texts"][:1]
            total = counts.sum(keepdims=True)
            mean = _pooled(self.means(whole, total), text)
            row["trust"] = text.any() * trust(mean, text, total, pair["naming"]["centres"])[0]
        return row

    def scores_of(self, head: Tree, descriptors: Float[Array, "B D"]) -> dict[str, Array]:
        scores = super().scores_of(head, descriptors)
        if "texts" not in head:
            return scores
        images, texts = scores["whitened"], head["texts"]
        names = jnp.matmul(_pooled(descriptors, texts), texts.T)
        return {"whitened": self._both(head, images, names), "images": images, "names": names}

    def as_unknown(
        self, head: Tree, scores: Tree, own: Bool[np.ndarray, "B C"]
    ) -> Float[np.ndarray, "B C"]:
        if "texts" in head:  # Its own name would otherwise lower every other score.
            both = self._both(head, jnp.where(own, -jnp.inf, scores["images"]), scores["names"])
            scores = {"whitened": both}
        return super().as_unknown(head, scores, own)

    def upgraded(self, head: Tree) -> Tree:
        if "named" in head:
            raise UserError(
                "An unreleased version made this head, and weighed its names in another way. "
                "Run it again in a new folder."
            )
        return super().upgraded(head)

    def contributions(self, head: Tree, features: Features) -> Terms:
        if "texts" not in head:
            return super().contributions(head, features)
        scores = self.scores(head, features)
        return self.terms(head, features, scores["whitened"] - scores["images"])

    def strands_a_name(self, head: Tree) -> bool:
        return "texts" in head and not (head["lengths"].all() or _has_both(head).any())

    def compares_classes(self, head: Tree) -> bool:
        return "texts" in head

    def _both(
        self, head: Tree, images: Float[Array, "B C"], names: Float[Array, "B C"]
    ) -> Float[Array, "B C"]:
        # Names are weighed against that of the best class by images, so that one which is trusted
        # more gains nothing by that alone. A class without images starts from that class's score.
        best = jnp.where(_has_both(head)[None], images, -jnp.inf).argmax(axis=1, keepdims=True)
        start = jnp.where(head["lengths"][None] > 0, images, jnp.take_along_axis(images, best, 1))
        lead = names - jnp.take_along_axis(names, best, 1)
        return start + self.name_weight * head["naming"]["need"] * head["trust"][None] * lead


def _pooled(descriptors: Float[Any, "B D"], texts: Float[Any, "C d"]) -> Float[Any, "B d"]:
    """The unit pooled feature is a descriptor's last block."""
    return descriptors[:, -texts.shape[1] :]


def _has_both(head: Tree) -> Bool[Array, " C"]:
    return (head["trust"] > 0) & (head["lengths"] > 0)
