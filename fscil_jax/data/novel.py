"""A second data set, from which the novel classes come."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Incidental
from fscil_jax.data import contents
from fscil_jax.data.dataset import Dataset, Examples
from fscil_jax.data.sources.layout import Layout, Names
from fscil_jax.data.sources.opening import Data


class NovelData(Layout):
    """With a `name` or a `path`, the novel classes come from here, and `data` gives the base ones.

    The fields that it lacks, such as `test_per_class`, are those of `data`.
    """

    name: str = "folder"
    """As `data.name`, for a second data set that gives all the novel classes."""
    path: Incidental[str | None] = None
    """Where that is, in any of the layouts."""
    shot_lists: Incidental[str | None] = None
    """A list of its images to take as shots. By default they are drawn."""
    leave_out: Names = None
    """Its classes that are not used, such as those that the base session has too."""
    rename: Names = None
    """Other names for its classes, such as `apple=red apple`."""

    @property
    def given(self) -> bool:
        return bool(self.name != "folder" or self.path or self.train_path)

    def beside(self, data: Data) -> Data:
        return data.model_copy(update=dict(self) | {"configured": None})


@contextmanager
def in_its_own_terms() -> Iterator[None]:
    """The readers' errors name the fields of `data`."""
    try:
        yield
    except UserError as error:
        fields = rf"\bdata\.(?=({'|'.join(NovelData.model_fields)})\b)"
        raise UserError(
            f"In the novel data: {re.sub(fields, 'novel_data.', str(error))}"
        ) from error


def check_names(base: Sequence[str], novel: Sequence[str]) -> None:
    """Refuse a class that both may have, as `Fruit/Orange` and `orange` are the same."""

    def words(name: str) -> str:
        return re.sub(r"^\d+\.(?=\D)|[-_ ]", "", name).casefold()

    def innermost(name: str) -> str:
        return words(name.rpartition("/")[2])

    whole, ends = set(map(words, base)), set(map(innermost, base))
    if both := [name for name in novel if words(name) in whole | ends or innermost(name) in whole]:
        raise UserError(
            f"These are named like base classes: {', '.join(both)}. Set data.leave_out to those "
            "that are the same, and give the others new names with data.rename."
        )


def without_copies(dataset: Dataset, classes: int, known: Sequence[Examples]) -> Dataset:
    """Without the images of its first so many classes that are copies of `known` ones."""

    def others(part: Examples) -> Examples:
        used = part[part.labels < classes]
        rows = [row for each in known for row in contents.copies_across(used, each)]
        return part[~np.isin(part.rows, rows)]

    return Dataset(
        dataset.class_names, others(dataset.train), dataset.test and others(dataset.test)
    )
