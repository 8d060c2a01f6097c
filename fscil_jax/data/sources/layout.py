"""What a user may state about a data set, in place of having it found."""

from typing import Literal

from pydantic import PositiveInt

from fscil_jax.options import Incidental, Options


class Layout(Options):
    """`class_depth` is "any" to take every folder of images as a class, without doubting it."""

    train_path: Incidental[str | None] = None
    """A folder or list of the training images. By default it is found from the layout."""
    test_path: Incidental[str | None] = None
    """A folder or list of the test images. By default it is found from the layout."""
    class_depth: PositiveInt | Literal["auto", "any"] = "auto"
    """How many levels of folders name a class. With `any`, every folder of images is a class."""
    path_column: str | None = None
    """The heading of the paths in a list, or of the images in a parquet file."""
    label_column: str | None = None
    """The heading of the labels."""
    split_column: str | None = None
    """The heading of the split. `none` ignores a list's split."""

    @property
    def stated_depth(self) -> int | None:
        return self.class_depth if isinstance(self.class_depth, int) else None
