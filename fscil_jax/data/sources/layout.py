"""What a user may state about a data set, in place of having it found."""

from typing import Literal

from pydantic import PositiveInt

from fscil_jax.options import Incidental, Options


class Layout(Options):
    """`class_depth` is "any" to take every folder of images as a class, without doubting it."""

    train_path: Incidental[str | None] = None
    test_path: Incidental[str | None] = None
    class_depth: PositiveInt | Literal["auto", "any"] = "auto"
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None

    @property
    def stated_depth(self) -> int | None:
        return self.class_depth if isinstance(self.class_depth, int) else None
