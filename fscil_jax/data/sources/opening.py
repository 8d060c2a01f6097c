"""Finding a data set, and telling from its files which kind it is."""

import os
from pathlib import Path
from typing import Literal

from etils import epath
from pydantic import NonNegativeInt, PositiveInt

from fscil_jax import paths
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import digits, downloads, folders, spreadsheets
from fscil_jax.data.sources.benchmarks import BENCHMARKS
from fscil_jax.errors import UserError
from fscil_jax.options import Fraction, Incidental, Options, Seed


class Data(Options):
    """`name` says which data it is, and `path` where, in any of the layouts."""

    name: Literal["folder", "digits", "cifar100", "cub200", "mini_imagenet", "imagenet_subset"] = (
        "folder"
    )
    path: Incidental[str | None] = None
    shot_lists: Incidental[str | None] = None
    official_split: Literal["auto"] | bool = "auto"
    split_seed: Seed = 0
    test_fraction: Fraction = 0.2
    train_per_class: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    workers: Incidental[NonNegativeInt | None] = None
    cache_mb: Incidental[NonNegativeInt] = 1024

    @property
    def generated(self) -> bool:
        return self.name == "digits" and not self.path

    @property
    def location(self) -> epath.Path:
        usual: str = "images" if self.name == "folder" else self.name
        if self.name in BENCHMARKS:
            usual = BENCHMARKS[self.name].folder
        if not self.path:
            return paths.locate(os.environ.get("FSCIL_DATA") or "data") / usual
        given = paths.locate(self.path)
        return given / usual if self.name in BENCHMARKS and (given / usual).exists() else given


def open_dataset(data: Data) -> Dataset:
    if data.generated:
        return digits.make(data.split_seed)
    location, benchmark = data.location, BENCHMARKS.get(data.name)
    if not location.exists():
        if benchmark is None:
            raise UserError(
                f"There is no {location}. Set --config.data.path to a folder that holds one folder "
                "of images a class, or to a CSV file of paths and labels."
            )
        # A path that the user typed is more likely mistyped than waiting for a download.
        if (
            data.path
            or data.name not in downloads.manifest()["archives"]
            or paths.is_remote(location)
        ):
            raise UserError(f"{location} is missing. {benchmark.advice}")
        downloads.archive(data.name, Path(location), benchmark.advice)
    return read(location)


def read(location: epath.Path) -> Dataset:
    if prepared := _prepared_within(location):
        from fscil_jax.data.sources import records  # TFDS is slow to import.

        return records.read(prepared)
    if paths.is_remote(location):
        raise UserError(
            f"{location} holds no prepared data, the only kind read from a bucket. "
            "See `fscil prepare --help`."
        )
    path = Path(location)
    if path.is_file():
        if path.suffix.lower() not in spreadsheets.SUFFIXES:
            raise UserError(
                f"{path} is neither a folder nor a CSV file. Unpack an archive; "
                "save a workbook as 'CSV UTF-8'."
            )
        return spreadsheets.read(path)
    for benchmark in BENCHMARKS.values():
        if dataset := benchmark.read(path):
            return dataset
    return folders.read(path)


def _prepared_within(location: epath.Path) -> epath.Path | None:
    """TFDS keeps a data set in NAME/VERSION or NAME/CONFIG/VERSION; NAME will do if it has one."""
    if not location.is_dir():
        return None
    if (location / "dataset_info.json").exists():
        return location
    patterns = (
        "[0-9]*.[0-9]*.[0-9]*/dataset_info.json",
        "*/[0-9]*.[0-9]*.[0-9]*/dataset_info.json",
    )
    found = sorted(file.parent for pattern in patterns for file in location.glob(pattern))
    if len(found) > 1:
        raise UserError(
            f"{location} holds several prepared data sets. Name one: {', '.join(map(str, found))}."
        )
    return found[0] if found else None
