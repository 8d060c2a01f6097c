"""The head of `comp_plus`: the whitened score of a class's images, plus the cosine with its name.

docs/composition.md derives it.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import NonNegativeFloat

from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import HeadField
from fscil_jax.heads.whitened import WhitenedHead
from fscil_jax.interface import Session, TextHead, Tree, tables
from fscil_jax.scores.attribution import Terms
from fscil_jax.scores.names import with_names_alone
from fscil_jax.scores.transforms import normalise


class CompPlusHead(WhitenedHead, TextHead):
    """With a text tower, a class also has a row of `texts`, which is zero if it has no name.

    `naming` then holds their `weight`, and marks the pooled feature's `columns` that they meet.
    """

    needs_names = False
    class_tables = (*WhitenedHead.class_tables, "texts")

    name_weight: HeadField[NonNegativeFloat] = 6.0
    """The weight of a name's cosine, where the names tell all base classes apart. 0 uses none."""

    def enrol(self, params: Tree, session: Session) -> Tree:
        old, pictured = params["head"], session.counts > 0
        uses_names = "texts" in old if session.index else self.name_weight > 0
        texts = session.texts() if uses_names and session.backbone.has_class_token else None
        if not pictured.all():
            self._check_name_alone(old, session)
        head = super().enrol(params, session) if pictured.any() else old
        if texts is None:
            return head
        rows = np.asarray(normalise(texts.names + texts.described))
        if session.index == 0:
            head["naming"] = self._naming(head, session.counts, rows, texts.columns)
        # A class without images gets zeros, after the classes that come before it.
        gaps = session.old_classes + np.cumsum(pictured)[~pictured]
        filled = {name: np.insert(head[name], gaps, 0, 0) for name in WhitenedHead.class_tables}
        return tables.appended(head | filled, {"texts": rows})

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        if counts[0]:
            return super().merged(pair, counts)
        return {name: pair[name][1] for name in WhitenedHead.class_tables}

    def scores_of(self, head: Tree, descriptors: Float[Array, "B D"]) -> dict[str, Array]:
        scores = super().scores_of(head, descriptors)
        if "texts" not in head:
            return scores
        images, naming = scores["whitened"], head["naming"]
        names = _cosines(descriptors, head["texts"], naming["columns"])
        words, (pictured, named) = naming["weight"] * names, _has(head)
        # A class that lacks one of the two borrows it from the image's best class that has both.
        by_name, by_images = (
            with_names_alone(images + words, own, pictured & named) for own in (words, images)
        )
        both = jnp.where(named[None], by_name, by_images)
        return {"whitened": both, "images": images, "names": names}

    def contributions(self, head: Tree, features: Features) -> Terms:
        if "texts" not in head:
            return super().contributions(head, features)
        scores = self.scores(head, features)
        return self.terms(head, features, scores["whitened"] - scores["images"])

    def compares_classes(self, head: Tree) -> bool:
        return "texts" in head and not np.all(_has(head))

    def _check_name_alone(self, head: Tree, session: Session) -> None:
        name = session.class_names[session.old_classes + session.counts.argmin()]
        if not self.name_weight:
            raise UserError(f"The class {name!r} has no images, and comp_plus.name_weight is 0.")
        if not (session.index and "texts" in head and np.logical_and(*_has(head)).any()):
            raise UserError(
                f"The class {name!r} has no images. comp_plus weighs a name against earlier "
                "classes that have both images and a readable name, and there is none. Set "
                "names.readable for the run, or use head=zero_shot or bimc."
            )

    def _naming(
        self, head: Tree, counts: np.ndarray, texts: Float[np.ndarray, "C d"], columns: slice
    ) -> Tree:
        """Names such as a pet's or a product's say little, and so count for less."""
        marks = np.zeros(texts.shape[1], np.float32)
        marks[columns] = 1
        named = texts.any(axis=1)
        cosines = np.asarray(_cosines(self.means(head, counts)[named], texts[named], marks))
        right = (cosines.diagonal() >= cosines.max(axis=1, initial=-1)).sum()
        share = (right + 1) / (named.sum() + 2)  # Laplace's rule, for a handful of classes.
        return {"columns": marks, "weight": np.float32(self.name_weight * share)}


def _cosines(
    descriptors: Float[Array, "B D"], texts: Float[Array, "C d"], columns: Float[Array, " d"]
) -> Float[Array, "B C"]:
    """The pooled feature is a descriptor's last block."""
    return jnp.matmul(normalise(descriptors[:, -len(columns) :] * columns[None]), texts.T)


def _has(head: Tree) -> tuple[Bool[Array, " C"], Bool[Array, " C"]]:
    """Which classes have images, and which a name."""
    return head["lengths"] > 0, jnp.abs(head["texts"]).max(axis=1) > 0
