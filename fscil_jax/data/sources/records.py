"""TFDS data sets in ArrayRecord files, read and written without TensorFlow or the network."""

import hashlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.proto import tf_example_pb2

from fscil_jax.core import paths
from fscil_jax.core.console import progress, say
from fscil_jax.core.errors import UserError
from fscil_jax.core.machine import cache_folder
from fscil_jax.data.dataset import Dataset, Examples, ImageStore
from fscil_jax.data.sources import roles

FORMAT = 1
INFO = "dataset_info.json"

_ID_FEATURES = ("id", "image/filename", "file_name", "filename", "image_id")


@dataclass(frozen=True)
class Records(ImageStore):
    """We decode the images ourselves: TFDS's pixels depend on whether OpenCV is installed."""

    examples: Any
    feature: str
    ids: list[str]

    def encoded(self, row: int) -> bytes:
        return _fields(self.examples[row])[self.feature].bytes_list.value[0]


def read(folder: epath.Path) -> Dataset:
    try:
        return _read(folder)
    except UserError:
        raise
    except Exception as error:  # Those of TFDS, protobuf and ArrayRecord share no base class.
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The TFDS data set in {folder} is damaged or incomplete ({cause}). "
            "Prepare or copy it again."
        ) from error


def _read(folder: epath.Path) -> Dataset:
    builder = tfds.builder_from_directory(_local_copy(folder))
    info, ours = builder.info, builder.info.metadata or {}
    if ours.get("fscil_format", FORMAT) > FORMAT:
        raise UserError(f"{folder} was prepared by a later fscil-jax. Upgrade it.")
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise UserError(
            f"{folder} is not in ArrayRecord files. Prepare it with --file_format=array_record."
        )
    image, label = (
        _feature(info, kind, folder) for kind in (tfds.features.Image, tfds.features.ClassLabel)
    )
    train = next((name for name in roles.TRAIN_NAMES if name in info.splits), None)
    if train is None:
        raise UserError(f"{folder} has no train split, only {', '.join(info.splits)}.")
    names = ours.get("class_names") or info.features[label].names
    # A split whose labels are withheld has them all at -1.
    tests = (
        _examples(builder, name, image, label) for name in roles.TEST_NAMES if name in info.splits
    )
    return Dataset(
        tuple(names),
        _examples(builder, train, image, label),
        next(filter(len, tests), None),
        "TFDS files",
    )


def _fields(record: bytes) -> Any:
    return tf_example_pb2.Example.FromString(record).features.feature


def _feature(info: Any, kind: type, folder: epath.Path) -> str:
    names = [name for name, feature in info.features.items() if isinstance(feature, kind)]
    chosen = [name for name in names if name in ("image", "label")] or names
    if len(chosen) != 1:
        raise UserError(f"{folder} needs one {kind.__name__} feature, and has {len(names)}.")
    return chosen[0]


def _examples(builder: Any, split: str, image: str, label: str) -> Examples:
    records = builder.as_data_source(
        split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
    )
    labels, ids = [], []
    with progress(f"Indexing {split}", len(records), unit="image") as bar:
        for row in range(len(records)):
            features = _fields(records[row])
            labels.append(features[label].int64_list.value[0])
            names = [
                value
                for key in _ID_FEATURES
                if key in features
                for value in features[key].bytes_list.value
            ]
            ids.append(names[0].decode(errors="surrogateescape") if names else f"{split}/{row}")
            bar.update()
    examples = Examples.of(Records(records, image, ids), labels, ids)
    return examples[examples.labels >= 0]


def _local_copy(folder: epath.Path) -> Path:
    """Shuffled reads from a bucket would each cost a round trip, so it is copied once."""
    if not paths.is_remote(folder):
        return Path(folder)
    key = hashlib.sha256(str(folder).encode() + (folder / INFO).read_bytes()).hexdigest()[:16]
    local = cache_folder() / "prepared" / key
    local.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(local.with_suffix(".lock")):
        if not (local / INFO).exists():
            say(f"Copying {folder} to {local}")
            _copy_files(folder, epath.Path(local))
    return local


def _copy_files(source: epath.Path, target: epath.Path) -> None:
    """The description goes last, so a copy that was cut short is not taken for a data set."""
    for file in sorted(source.iterdir(), key=lambda file: file.name == INFO):
        if not file.is_dir():
            with file.open("rb") as reader, (target / file.name).open("wb") as writer:
                shutil.copyfileobj(reader, writer, 2**24)


def write(dataset: Dataset, folder: epath.Path) -> None:
    """Store the images' own bytes under their ids, so that runs on the copy equal the source's."""
    remote = paths.is_remote(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(
            f"{folder} is not empty, and nothing in it will be overwritten. Choose a new folder."
        )
    if not remote:
        folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=None if remote else folder.parent, prefix=".preparing"
    ) as scratch:
        builder = FscilImages(dataset, data_dir=scratch, file_format="array_record")
        offline = tfds.download.DownloadConfig(try_download_gcs=False)
        tfds.disable_progress_bar()
        with redirect_stdout(io.StringIO()):  # It would announce a download, to the scratch folder.
            try:
                builder.download_and_prepare(download_config=offline)
            except (OSError, RuntimeError) as error:  # ArrayRecord raises the latter.
                cause = str(error).partition("\n")[0]
                raise UserError(
                    f"Cannot write in {scratch}: {cause}. "
                    "If the disk is full, make room and repeat the command."
                ) from error
        if remote:
            _copy_files(builder.data_path, folder)
        else:
            Path(builder.data_path).replace(folder)


class _OfflineInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """TFDS would look for this data set's description in Google's public bucket."""


class FscilImages(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, dataset: Dataset, **options: Any) -> None:
        self._dataset = dataset
        super().__init__(**options)

    def _info(self) -> tfds.core.DatasetInfo:
        names = self._dataset.class_names
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(num_classes=len(names)),
            "id": tfds.features.Text(),
        }
        return _OfflineInfo(
            builder=self,
            description="Labelled images, prepared by fscil-jax.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            # ClassLabel's own file of names loses their outer spaces.
            metadata=tfds.core.MetadataDict(fscil_format=FORMAT, class_names=list(names)),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        splits = {"train": self._dataset.train, "test": self._dataset.test}
        return {name: self._generate_examples(part) for name, part in splits.items() if part}

    def _generate_examples(self, examples: Examples) -> Iterator[tuple[int, dict[str, Any]]]:
        with progress("Preparing", len(examples), unit="image") as bar:
            for row, label, name in zip(
                examples.rows.tolist(), examples.labels.tolist(), examples.ids, strict=True
            ):
                examples.source.open(row, least_side=1)  # A damaged image is named now.
                name = name.encode(errors="surrogateescape")
                yield row, {"image": examples.source.encoded(row), "label": label, "id": name}
                bar.update()
