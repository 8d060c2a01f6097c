"""Why an image has the score that it has for a class."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, UInt8

from fscil_jax.backbones import Backbone, Features
from fscil_jax.core.errors import UserError
from fscil_jax.interface import Head, Tree
from fscil_jax.scores.attribution import Terms, nearest_primitives


class Source(NamedTuple):
    """The base primitive that is most like a novel one, and the absolute cosine between them."""

    class_name: str
    primitive: int
    likeness: float

    @property
    def weak(self) -> bool:
        """Whether they share under half of their variance, which is what the score compares."""
        return self.likeness**2 < 0.5


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    """`contributions`, `heat_map`, `primitives` and `reused` each sum to `score`.

    Attributes:
        score_name: which of the head's scores is explained.
        picture: the image as the backbone saw it.
        sources: one for each primitive of a novel class, and none for a base class.
        linear_primitive: the one that stands for the mean patch, and not for a part.
    """

    class_name: str
    score_name: str
    score: float
    picture: UInt8[np.ndarray, "H W 3"]
    contributions: Float[np.ndarray, "n N"]
    sources: tuple[Source, ...]
    linear_primitive: int | None = None

    @property
    def heat_map(self) -> Float[np.ndarray, "h w"]:
        return as_grid(self.contributions.sum(axis=1))

    @property
    def primitives(self) -> Float[np.ndarray, " N"]:
        return self.contributions.sum(axis=0)

    @property
    def reused(self) -> dict[str, float]:
        """By base class, largest first: the score carried by primitives most like its own."""
        return by_base_class(self.sources, self.primitives) if self.sources else {}

    def to_json(self) -> dict[str, Any]:
        return {
            "class": self.class_name,
            "score_name": self.score_name,
            "score": self.score,
            "contributions": self.contributions.tolist(),
            "heat_map": self.heat_map.tolist(),
            "primitives": self.primitives.tolist(),
            "sources": [source._asdict() | {"weak": source.weak} for source in self.sources],
            "linear_primitive": self.linear_primitive,
            "reused": self.reused,
        }


def by_base_class(sources: Sequence[Source], parts: Float[np.ndarray, " N"]) -> dict[str, float]:
    """The primitives' `parts`, totalled by their sources' classes, largest first."""
    totals: Any = Counter()
    for source, part in zip(sources, parts.tolist(), strict=True):
        totals[source.class_name] += part
    return dict(totals.most_common())


def as_grid(by_patch: Float[np.ndarray, "... n"]) -> Float[np.ndarray, "... h w"]:
    side = math.isqrt(by_patch.shape[-1])
    return by_patch.reshape(*by_patch.shape[:-1], side, side)


def explained_score(head: Head, backbone: Backbone) -> str:
    """The name of the score that `head.contributions` takes apart, if it can on this backbone."""
    if head.explained is None:
        raise UserError(
            "This head's scores do not come apart by patch. "
            "Those of comp, comp_plus, prototype, teen and the softmax baselines do."
        )
    if backbone.has_class_token and not head.has_primitives:
        raise UserError(
            "This head scores the backbone's class token, which has no place in the image. "
            "Use head=comp or comp_plus to explain a ViT."
        )
    return head.explained


def terms_of(head: Head, table: Tree, label: int, image: Features) -> Float[np.ndarray, "n N"]:
    """Each patch and primitive's part in one image's score for one class."""
    if not head.compares_classes(table):
        table, label = _of_class(table, label), 0
    return np.asarray(_contributions(head, table, image))[0, label]


@partial(jax.jit, static_argnums=0)
def _contributions(head: Head, table: Tree, features: Features) -> Terms:
    return head.contributions(table, features)


def _of_class(table: Tree, label: int) -> Tree:
    """A head's branch as if it knew one class."""
    # Scalars and nested dicts belong to all classes.
    by_class = (name for name, rows in table.items() if getattr(rows, "ndim", 0))
    return table | {name: table[name][label : label + 1] for name in by_class}


def base_sources(table: Tree, label: int, base_names: Sequence[str]) -> tuple[Source, ...]:
    """The source of each primitive of a novel class."""
    primitives = table["primitives"]
    base = primitives[: len(base_names)].reshape(-1, primitives.shape[2])
    rows, cosines = map(np.asarray, nearest_primitives(primitives[label], base))
    owners, numbers = np.divmod(rows, primitives.shape[1])
    return tuple(
        Source(base_names[owner], int(number), abs(float(cosine)))
        for owner, number, cosine in zip(owners, numbers, cosines, strict=True)
    )
