"""Heads that read the classes' names."""

from typing import ClassVar

from fscil_jax.interface.head import Head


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
