"""What a user may state about a data set, in place of having it found."""

import glob
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Incidental, Options, StoredOnly

Names = str | tuple[str, ...] | None

STATE_THEM = "State the splits with data.train_path and data.test_path"
OR_CLASSES = "or set data.class_depth=any if these folders are classes."


def to_ignore(path: str | Path) -> str:
    """The end of a refusal. A comma would divide the pattern."""
    pattern = glob.escape(Path(path).name).replace(",", "?")
    return f"If it is no part of the data, move it or set data.ignore='{pattern}'."


def names_in(given: Names) -> tuple[str, ...]:
    """Text is divided at commas, so that a name may have spaces."""
    parts = given.split(",") if isinstance(given, str) else given or ()
    return tuple(name for part in parts if (name := part.strip()))


class Layout(Options):
    """Each field settles something that the files alone leave open."""

    train_path: Incidental[str | None] = None
    """A folder or list of the training images. By default it is found from the layout."""
    test_path: Incidental[str | None] = None
    """A folder or list of the test images. By default it is found from the layout."""
    image_root: Incidental[str | None] = None
    """The folder in which a list's paths start. By default it is the list's, or `data.path`."""
    ignore: Incidental[Names] = None
    """Files and folders that are no part of the data, as patterns such as `*.json,masks`."""
    class_depth: PositiveInt | Literal["auto", "any"] = "auto"
    """How many levels of folders name a class. With `any`, every folder of images is a class."""
    path_column: str | None = None
    """The heading of the paths in a list, or of the images in a parquet file."""
    label_column: str | int | None = None
    """The heading of the labels or, in a list without a header, their column's number from 1.
    With `none`, the folders are the classes."""
    split_column: str | None = None
    """The heading of the split. `none` says that no column, list or file name states one."""
    as_released: StoredOnly[Incidental[bool]] = False
    """Plan the data as runs of formats 1 and 2 did. Only those runs set it."""

    @property
    def stated_depth(self) -> int | None:
        return self.class_depth if isinstance(self.class_depth, int) else None

    @property
    def stated_label(self) -> str | None:
        return None if self.label_column in (None, "none") else str(self.label_column)

    @property
    def doubts_split(self) -> bool:
        """Whether anything that was not read may state a split."""
        return not self.as_released and self.split_column != "none"

    def refuse(self, doubt: str) -> None:
        """A stored run goes on past what its release accepted."""
        if not self.as_released:
            raise UserError(doubt)
