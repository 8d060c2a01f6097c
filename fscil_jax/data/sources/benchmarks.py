"""The published benchmarks, in the layouts that researchers have on disk."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Dataset, Decoded, Examples, Listed
from fscil_jax.data.sources import mini_imagenet, spreadsheets


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """`folder` is its usual name. `read` gives None for a folder in another layout."""

    folder: str
    contents: str
    origin: str
    read: Callable[[Path], Dataset | None]
    class_counts: tuple[int, ...]
    shot: int = 5
    has_lists: bool = True  # Of official shots.

    def advice(self, *, path_given: bool) -> str:
        usual = "put it under $FSCIL_DATA or ./data, or name it with --config.data.path"
        remedy = "correct its path" if path_given else usual
        return (
            f"It comes from {self.origin}. Expected {self.folder}/ with {self.contents}: {remedy}."
        )


class _ArraysOnly(pickle.Unpickler):
    """Builds lists, text and NumPy arrays, and refuses a file that asks for anything else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(0).__reduce_ex__(5)[0],
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # Protocol 2's bytes.
        }
        if (key := (module.replace("._core.", ".core."), name)) not in allowed:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return allowed[key]


def _read_cifar(root: Path) -> Dataset | None:
    if not (root / "meta").is_file():
        return None

    def text(value: str | bytes) -> str:
        return value.decode() if isinstance(value, bytes) else value

    def load(name: str, convert: Callable[[dict[str, Any]], Any]) -> Any:
        try:
            with (root / name).open("rb") as file:
                fields = _ArraysOnly(file, encoding="bytes").load()
            return convert({text(key): value for key, value in fields.items()})
        except Exception as error:  # A damaged pickle can raise anything.
            raise UserError(
                f"{root / name} is not CIFAR-100's file ({error}). Download it again."
            ) from error

    def examples(split: str, fields: dict[str, Any]) -> Examples:
        labels = fields["fine_labels"]
        pixels = fields["data"].reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        ids = [cifar_id(row, split) for row in range(len(labels))]
        return Examples.of(Decoded(np.ascontiguousarray(pixels, np.uint8), 32), labels, ids)

    return Dataset(
        load("meta", lambda fields: tuple(map(text, fields["fine_label_names"]))),
        load("train", lambda fields: examples("train", fields)),
        load("test", lambda fields: examples("test", fields)),
    )


def cifar_id(row: int, split: str = "train") -> str:
    """As TFDS spells it, so that its copy matches the official lists too."""
    return f"{split}_{row:05d}"


def _read_cub(root: Path) -> Dataset | None:
    if not (root / "image_class_labels.txt").is_file():
        return None
    files, labels, in_train, classes = (
        _numbered(root / f"{name}.txt")
        for name in ("images", "image_class_labels", "train_test_split", "classes")
    )
    label_of = {str(number): label for label, number in enumerate(sorted(classes))}
    for image, file in files.items():
        if labels.get(image) not in label_of or in_train.get(image) not in ("0", "1"):
            raise UserError(
                f"The lists in {root} give no valid class and split for image {image}, {file}."
            )

    def examples(flag: str) -> Examples:
        chosen = [image for image in files if in_train[image] == flag]
        ids = [files[image].replace("\\", "/") for image in chosen]
        paths = Listed([str(root / "images" / name) for name in ids])
        return Examples.of(paths, [label_of[labels[image]] for image in chosen], ids)

    return Dataset(
        tuple(classes[number] for number in sorted(classes)), examples("1"), examples("0")
    )


def _numbered(file: Path) -> dict[int, str]:
    table = {}
    for line, text in spreadsheets.lines(file):
        number, *value = text.split(maxsplit=1)
        if not (number.isdecimal() and value):
            raise UserError(f"Line {line} of {file} should be a number and a value, not {text!r}.")
        table[int(number)] = value[0]
    return table


BENCHMARKS = {
    "cifar100": Benchmark(
        folder="cifar-100-python",
        contents="the files train, test and meta",
        origin="the Python archive on Alex Krizhevsky's CIFAR page",
        read=_read_cifar,
        class_counts=(60,) + (5,) * 8,
    ),
    "cub200": Benchmark(
        folder="CUB_200_2011",
        contents="images/, images.txt, classes.txt, image_class_labels.txt and "
        "train_test_split.txt",
        origin="CaltechDATA",
        read=_read_cub,
        class_counts=(100,) + (10,) * 10,
    ),
    "mini_imagenet": Benchmark(
        folder="miniimagenet",
        contents="train/, val/ and test/ of class folders, or images/ and the CSV files that "
        "list them",
        origin="an archive linked in the README of github.com/icoz69/CEC-CVPR2021 (it has no "
        "official download)",
        read=mini_imagenet.read,
        class_counts=(60,) + (5,) * 8,
    ),
    "imagenet_r": Benchmark(
        folder="imagenet-r",
        contents="train/ and test/ of class folders",
        origin="an archive linked in the README of github.com/DawnLIU35/FSCIL-ASP (its authors "
        "give it no split)",
        read=lambda root: None,
        class_counts=(100,) + (10,) * 10,
        has_lists=False,
    ),
}
WITH_LISTS = {name: benchmark for name, benchmark in BENCHMARKS.items() if benchmark.has_lists}
