"""What enrols classes and scores images."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, Int

from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Options
from fscil_jax.core.registry import REGISTRY, wrong_signature
from fscil_jax.core.trees import Tree
from fscil_jax.interface import tables
from fscil_jax.interface.method import Method
from fscil_jax.interface.session import Session


def _breach(part: type["Head"]) -> str | None:
    if not part.reads or not set(part.reads) <= set(Features._fields):
        return f"{part.__name__}.reads must be a tuple of 'patches', 'pooled' or both"
    return wrong_signature(part, Head, "enrol", "scores")


@REGISTRY.base_class("head", _breach)
class Head(Options):
    """A head enrols classes and scores images, on a backbone that it does not change.

    It must define `headline`, `enrol` and `scores`.

    Attributes:
        stands_alone: If false, it works only with the method of its own name.
        reads: The parts of `Features` that it reads, by default both. `("pooled",)` spares the
            memory of caching patches, of which it may then get none.
        explained: The name of the score that `contributions` takes apart, if there is one.
        has_primitives: Set this if the branch holds `primitives [C, N, d]`. Its arrays must then
            have one row a class, and what all classes share goes in a nested dict.
        linear_primitive: The number of a primitive that explanations should mark as linear.
        class_tables: The paths of all arrays in its branch that grow by a row a class. `scores` may
            get those with further rows, so that it is compiled once. No class's score may depend on
            the further rows, which `head["is_class"]` marks as false. A subclass that defines
            `scores` does not inherit this. A head that names none is padded only if its traced
            `scores` plainly treats each class by itself, and is otherwise compiled for each number
            of classes.
        class_axis: The axis of the `class_tables` that counts the classes.
    """

    stands_alone: ClassVar[bool] = True
    reads: ClassVar[tuple[str, ...]] = Features._fields
    explained: ClassVar[str | None] = None
    has_primitives: ClassVar[bool] = False
    linear_primitive: ClassVar[int | None] = None
    class_tables: ClassVar[tuple[str, ...]] = ()
    class_axis: ClassVar[int] = 0

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        super().__pydantic_init_subclass__(**keywords)
        scorer = next(kind for kind in cls.__mro__ if vars(kind).keys() & {"scores", "scores_of"})
        cls.class_tables = vars(cls).get("class_tables", vars(scorer).get("class_tables", ()))

    @property
    def mirrors(self) -> bool:
        """If true, its features are averaged with the mirror image's, where training flips."""
        return False

    @property
    def blends_last_stage(self) -> bool:
        """If true, its features come from the mean map of a trained ResNet's last stage.

        That does not apply under a method's own `embed`, unless it has several `maps_side_by_side`.
        """
        return False

    def takes_from(self, method: Method) -> bool:
        """Say whether `enrol` reads what this method trains beside the backbone.

        On a frozen backbone, a run is refused if its training could change no score.
        """
        return not self.stands_alone

    def check_room(self, classes: int) -> None:
        """Raise a `UserError` if it cannot hold so many classes. It is asked before training."""

    @property
    @abstractmethod
    def headline(self) -> str:
        """This names the score that is the prediction."""

    @abstractmethod
    def enrol(self, params: Tree, session: Session) -> Tree:
        """Give the `head` branch with the session's classes added."""

    def upgraded(self, head: Tree) -> Tree:
        """Give a loaded branch in its present layout, if that has changed since it was saved."""
        return head

    def other_backbones(self, params: Tree) -> dict[str, Tree]:
        """Give more weights for the backbone, by name. `scores` gets their features as keywords."""
        return {}

    @abstractmethod
    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        """Give a dict of named scores `[B, C]`, of every class so far. Higher is better."""

    def contributions(self, head: Tree, features: Features) -> Float[Array, "B C n N"]:
        """Give each patch and primitive's part `[B, C, n, N]` in the `explained` score."""
        raise NotImplementedError

    def compares_classes(self, head: Tree) -> bool:
        """Say whether a class's `contributions` need the others' rows. By default they get none."""
        return False

    def as_unknown(
        self, head: Tree, scores: Tree, own: Bool[np.ndarray, "B C"]
    ) -> Float[np.ndarray, "B C"]:
        """Give the headline scores as if each image's `own` class were unknown, and scored -inf."""
        return np.where(own, -np.inf, scores[self.headline])

    def keep_classes(self, head: Tree, kept: Bool[np.ndarray, " C"]) -> Tree:
        """Give the branch with only the classes that `kept` marks, for `remove_classes`.

        By default, the `class_tables` and every top-level array with one row a class lose the other
        rows. An array that has that length by chance, and does not grow, is put back whole.
        """
        leaves = flatten_dict(head, sep="/")
        named = {
            path: np.compress(kept, table, self.class_axis)
            for path, table in leaves.items()
            if path in self.class_tables
        }
        others = {k: head[k][kept] for k in tables.by_class(head, len(kept)) if k not in named}
        return unflatten_dict(leaves | named | others, sep="/")

    def merged(self, pair: Tree, counts: Int[np.ndarray, " 2"]) -> Tree:
        """Give one row for each table, for `add_shots`. By default it refuses.

        `pair` is a branch of two classes, which were enrolled from `counts` images.
        """
        raise UserError(
            "This head cannot add shots to a class. "
            "Remove the class, and add it again with all of its images."
        )


class DescriptorHead(Head):
    """A head that reads an image only through a descriptor, which is kept in place of its patches.

    It must define `basis`, `describe` and `scores_of` instead of `scores`, and enrols from
    `session.descriptors`. The static methods cannot see its fields, so that what they give may be
    shared with other runs. Their settings go in the basis.
    """

    @staticmethod
    def fit_basis(batches: Iterator[Features], *args: Any, **settings: Any) -> Tree:
        """Give a flat dict of arrays, which `session.fit_basis` keeps for other runs."""
        raise NotImplementedError

    @abstractmethod
    def basis(self, head: Tree) -> Tree:
        """Give the arrays that `describe` reads, with all that `fit_basis` gave.

        Descriptors are kept while these stay the same.
        """

    @staticmethod
    @abstractmethod
    def describe(basis: Tree, features: Features) -> Float[Array, "B D"]:
        """Give each image's descriptor `[B, D]`. It is jitted."""

    @abstractmethod
    def scores_of(self, head: Tree, descriptors: Float[Array, "B D"]) -> dict[str, Array]:
        """Give a dict of named scores `[B, C]`, as `scores` does."""

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return self.scores_of(head, self.describe(self.basis(head), features))
