"""What enrols classes and scores images."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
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
    """Enrols classes and scores images, on a backbone that it does not change.

    Attributes:
        class_tables: the paths of all arrays in its branch that grow by a row a class. Naming
            them lets `scores` be given more rows than there are classes, and so be compiled once.
            No class's score may then depend on the further rows, which `head["is_class"]` marks
            as false. A class that defines `scores` does not inherit this.
        class_axis: the axis of those arrays that counts the classes.
    """

    stands_alone: ClassVar[bool] = True  # If not, it works only with the method of its own name.
    reads: ClassVar[tuple[str, ...]] = Features._fields  # Patches are cached only if it has them.
    explained: ClassVar[str | None] = None  # The score that `contributions` takes apart.
    has_primitives: ClassVar[bool] = False  # Its branch has `primitives [C, N, d]`.
    linear_primitive: ClassVar[int | None] = (
        None  # One that responds linearly, and not by a square.
    )

    class_tables: ClassVar[tuple[str, ...]] = ()
    class_axis: ClassVar[int] = 0

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        super().__pydantic_init_subclass__(**keywords)
        scorer = next(parent for parent in cls.__mro__ if "scores" in vars(parent))
        cls.class_tables = vars(cls).get("class_tables", vars(scorer).get("class_tables", ()))

    @property
    def mirrors(self) -> bool:
        """Whether it wants features averaged with the mirror image's, where training flips."""
        return False

    @property
    def blends_last_stage(self) -> bool:
        """Whether it wants a trained backbone's map averaged over the blocks of its last stage."""
        return False

    def takes_from(self, method: Method) -> bool:
        """Whether `enrol` reads what this method trains beside the backbone."""
        return not self.stands_alone

    def check_room(self, classes: int) -> None:
        """Refuse, with a `UserError`, more classes than it can hold."""

    @property
    @abstractmethod
    def headline(self) -> str:
        """Which of the scores is the prediction."""

    @abstractmethod
    def enrol(self, params: Tree, session: Session) -> Tree:
        """The `head` branch with the session's classes added."""

    def other_backbones(self, params: Tree) -> dict[str, Tree]:
        """More weights for the backbone. `scores` gets each one's features under its name."""
        return {}

    @abstractmethod
    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        """Named scores of every class so far. Higher is better."""

    def contributions(self, head: Tree, features: Features) -> Float[Array, "B C n N"]:
        """Each patch and primitive's part in the `explained` score."""
        raise NotImplementedError

    def keep_classes(self, head: Tree, kept: Bool[np.ndarray, " C"]) -> Tree:
        """The branch with only these classes. By default, in each array that has a row a class."""
        return head | {name: head[name][kept] for name in tables.by_class(head, len(kept))}

    def merged(self, pair: Tree, counts: Int[np.ndarray, " 2"]) -> Tree:
        """One row for each table, from a branch of two classes enrolled from so many images."""
        raise UserError(
            "This head cannot add shots to a class. "
            "Remove the class, and add it again with all of its images."
        )
