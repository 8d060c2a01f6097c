"""Finding a data set, and telling from its files which kind it is."""

import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from etils import epath
from pydantic import Field, NonNegativeInt, PositiveInt

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Fraction, Incidental, Seed
from fscil_jax.core.registry import REGISTRY
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import arrays, digits, downloads, folders, tree
from fscil_jax.data.sources.base import DataSource
from fscil_jax.data.sources.benchmarks import BENCHMARKS, WITH_LISTS
from fscil_jax.data.sources.layout import Layout, Names, names_in


class Files(DataSource):
    """Any of the layouts that `read` tells apart."""

    def open(self, location: epath.Path | None, seed: int, layout: Layout) -> Dataset:
        assert location is not None
        return read(location, layout, for_run=True)


class Digits(Files):
    """Generated, unless `data.path` names a prepared copy."""

    needs_path = False

    def open(self, location: epath.Path | None, seed: int, layout: Layout) -> Dataset:
        return digits.make(seed) if location is None else super().open(location, seed, layout)


class FromPython(Files):
    """What `fscil_jax.run` was given. A run folder cannot keep it."""

    needs_path = False
    _dataset: Dataset | None = None

    @classmethod
    def of(cls, train: Any, test: Any) -> "FromPython":
        source = cls()
        source._dataset = arrays.from_python(train, test)
        return source

    def open(self, location: epath.Path | None, seed: int, layout: Layout) -> Dataset:
        if self._dataset is None and location is None:
            raise UserError(
                "This run's images came from Python. Pass them to fscil_jax.run again, or save "
                "them as an .npz file and name that as the data."
            )
        return self._dataset or super().open(location, seed, layout)


REGISTRY.add_built_in(
    dict.fromkeys(("folder", *BENCHMARKS, "imagenet_subset"), Files)
    | {"digits": Digits, "python": FromPython}
)


class Data(Layout):
    """`name` says which data it is, and `path` where, in any of the layouts."""

    name: str = "folder"
    """`folder`, `digits`, `cifar100`, `cub200`, `mini_imagenet`, `imagenet_subset` or a plug-in's
    name."""
    path: Incidental[str | None] = None
    """Where the data is. By default its usual folder under `$FSCIL_DATA`, which is `images` for
    `folder`."""
    shot_lists: Incidental[str | None] = None
    """A list of the images to take as shots, or a folder of `session_K.txt` lists. By default a
    benchmark's official ones are downloaded, and other data's shots are drawn."""
    leave_out: Names = None
    """Classes that are not used, such as `clutter,other`."""
    rename: Names = None
    """Other names for classes, such as `n0153=finch,n0161=wren`. Equal names merge them."""
    official_split: Literal["auto"] | bool = "auto"
    """False uses a benchmark's copy as it is, without the official classes and split."""
    split_seed: Seed = 0
    """Splits unsplit data, and draws the subsets below. It follows no other seed, so a new draw of
    shots never turns training images into test images."""
    test_fraction: Fraction = 0.2
    """The share of each class that is held out of unsplit data, or for validation."""
    train_per_class: PositiveInt | None = None
    """Maximum training images per class. Does not limit the shots."""
    test_per_class: PositiveInt | None = None
    """Maximum test images per class."""
    workers: Incidental[NonNegativeInt | None] = None
    """Processes that decode large images. By default the spare cores; with 0, threads do it."""
    cache_mb: Incidental[NonNegativeInt] = 1024
    """Memory for decoded small images and features. The rest goes to a temporary file."""
    temporary_mb: Incidental[NonNegativeInt] = 1900
    """Disk space for a frozen backbone's patches. Beyond it they are extracted again when needed,
    unless a stage trains on them."""
    calibration_images: Incidental[NonNegativeInt] = 1000
    """Base training images used to calibrate probabilities, and at least two per class. 0 turns
    calibration off."""
    configured: DataSource | None = Field(default=None, exclude=True)  # With its section's fields.

    @property
    def source(self) -> DataSource:
        return self.configured or REGISTRY.get("data source", self.name)()

    @property
    def generated(self) -> bool:
        return not (self.source.needs_path or self.path or self.train_path)

    @property
    def own_shots(self) -> str | None:
        """`shot_lists`, unless they stand in for a benchmark's."""
        return None if self.name in WITH_LISTS or self.as_released else self.shot_lists

    @property
    def location(self) -> epath.Path:
        usual: str = "images" if self.name == "folder" else self.name
        if self.name in BENCHMARKS:
            usual = BENCHMARKS[self.name].folder
        if not self.path and self.train_path:
            return paths.locate(self.train_path)
        if not self.path:
            return paths.locate(os.environ.get("FSCIL_DATA") or "data") / usual
        given = paths.locate(self.path)
        return given / usual if self.name in BENCHMARKS and (given / usual).exists() else given


def open_dataset(data: Data) -> Dataset:
    dataset = _open(data)
    if isinstance(data.source, Files) and (doubt := arrays.doubt_about(dataset.train)):
        data.refuse(doubt)
    return dataset


def _open(data: Data) -> Dataset:
    if data.generated:
        return data.source.open(None, data.split_seed, data)
    location, benchmark = data.location, BENCHMARKS.get(data.name)
    if not location.exists():
        if not isinstance(data.source, Files):
            raise UserError(f"There is no {location}. Set --config.data.path to the data.")
        if benchmark is None:
            raise UserError(
                f"There is no {location}. Set --config.data.path to a folder that holds one folder "
                "of images a class, or to a CSV file of paths and labels."
            )
        advice = benchmark.advice(path_given=bool(data.path))
        # A path that the user typed is more likely mistyped than waiting for a download.
        if (
            data.path
            or data.name not in downloads.manifest()["archives"]
            or paths.is_remote(location)
        ):
            raise UserError(f"{location} is missing. {advice}")
        downloads.archive(data.name, Path(location), advice)
    if data.own_shots:  # They are read, though not here.
        own = glob.escape(paths.expanded(data.own_shots).name)
        data = data.model_copy(update={"ignore": (*names_in(data.ignore), own)})
    if data.train_path or data.test_path:
        train, test = (
            given and _stated(given, data) for given in (data.train_path, data.test_path)
        )
        within = Path(location) if data.path and location.is_dir() else None
        return folders.read_stated(
            train or Path(location), test or None, data, within, find_train=not train
        )
    return data.source.open(location, data.split_seed, data)


def _stated(given: str, data: Data) -> Path:
    """Inside `data.path` if it is there, and otherwise as any path is."""
    places = [Path(paths.locate(given))]
    if data.path:
        places.insert(0, Path(data.location, given))
    if (path := next(filter(Path.exists, places), None)) is None:
        raise UserError(f"There is no {' and no '.join(map(str, dict.fromkeys(places)))}.")
    if path.is_file() and not tree.is_list_name(path.name):
        raise UserError(
            f"data.train_path and data.test_path take a folder or a list, and {path} is neither."
        )
    return Path(os.path.normpath(path))


def read(location: epath.Path, layout: Layout, *, for_run: bool = False) -> Dataset:
    """`for_run` says that a split will be drawn if none is found, so nothing may be left unread."""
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
        if path.suffix.lower() == ".npz":
            return arrays.read_npz(path, layout)
        if path.suffix.lower() == ".parquet":
            from fscil_jax.data.sources import parquet  # So is pyarrow.

            return parquet.read([path], layout)
        if not tree.is_list_name(path.name):
            raise UserError(
                f"{path} is neither a folder nor a CSV, .npz or parquet file. Unpack an archive; "
                "save a workbook as 'CSV UTF-8'."
            )
        return folders.read_list(path, layout, for_run=for_run)
    for benchmark in BENCHMARKS.values():
        if dataset := benchmark.read(path):
            return replace(dataset, layout=f"the files of {benchmark.folder}")
    root = tree.scan(path, names_in(layout.ignore))
    if any(file.suffix == ".parquet" for file in root.other_files()):
        from fscil_jax.data.sources import parquet

        if dataset := parquet.read_folder(root, layout, for_run=for_run):
            return dataset
    return arrays.read_idx(path) or folders.read(tree.with_images(root), layout, for_run=for_run)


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
