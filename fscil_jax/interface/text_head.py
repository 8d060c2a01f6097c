"""Heads that read the classes' names."""

from typing import ClassVar, NoReturn

from fscil_jax.core.errors import UserError
from fscil_jax.core.trees import Tree
from fscil_jax.interface.head import Head
from fscil_jax.interface.session import Session


class TextHead(Head):
    """A head whose `enrol` reads `session.texts()`, and so can learn a class from its name alone.

    Such a class has 0 in `session.counts` and, in `merged`, in `counts`. It always has a readable
    name. A session may have no image at all, and `session.features` then gives no batch.

    Attributes:
        needs_names: If true, a backbone without a text tower, or a class without a readable name,
            is refused before any image is read. If false, `session.texts()` tells of either.
        uses_images: If false, a class without images is like any other, so a calibration holds for
            it too.
    """

    needs_names: ClassVar[bool] = True
    uses_images: ClassVar[bool] = True

    @property
    def uses_names(self) -> bool:
        """If false, its fields have turned names off, and it is treated as any other head."""
        return True

    def strands_a_name(self, head: Tree) -> bool:
        """Say whether a class without images has no class left to be weighed against."""
        return False


def refuse_name_alone(session: Session) -> NoReturn:
    name = session.class_names[session.old_classes + session.counts.argmin()]
    raise UserError(
        f"The class {name!r} has no images. Its name would be weighed against the base classes' "
        "names, but those are missing or say too little of their images. Give it images, or run "
        "again with names.readable set to what the base classes show, or with head=zero_shot."
    )
