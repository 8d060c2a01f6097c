"""What enrols classes and scores images."""

from abc import abstractmethod
from typing import ClassVar

from jaxtyping import Array, Float

from fscil_jax.backbones import Features
from fscil_jax.interface.session import Session
from fscil_jax.options import Options
from fscil_jax.registry import REGISTRY, wrong_signature
from fscil_jax.trees import Tree


def _breach(part: type["Head"]) -> str | None:
    if not part.reads or not set(part.reads) <= set(Features._fields):
        return f"{part.__name__}.reads must be a tuple of 'patches', 'pooled' or both"
    return wrong_signature(part, Head, "enrol", "scores")


@REGISTRY.base_class("head", _breach)
class Head(Options):
    """Enrols classes and scores images, on a backbone that it does not change."""

    stands_alone: ClassVar[bool] = True  # If not, it works only with the method of its own name.
    reads: ClassVar[tuple[str, ...]] = Features._fields  # Patches are cached only if it has them.
    explained: ClassVar[str | None] = None  # The score that `contributions` takes apart.
    has_primitives: ClassVar[bool] = False  # Its branch has `primitives [C, N, d]`.

    @property
    def mirrors(self) -> bool:
        """Whether it wants features averaged with the mirror image's, where training flips."""
        return False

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
