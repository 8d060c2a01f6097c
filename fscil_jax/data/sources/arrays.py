"""Images that come as arrays: in an .npz file, in MNIST's IDX files, or from Python."""

import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data import images
from fscil_jax.data.dataset import Dataset, Examples, Listed
from fscil_jax.data.sources import base, roles
from fscil_jax.data.sources.base import Sample
from fscil_jax.data.sources.layout import Layout

_KINDS = {
    "images": {"x", "images", "image", "imgs", "data"},
    "labels": {"y", "labels", "label", "targets", "target"},
}
_IDX = re.compile(r"(.*)[-_](images|labels)[-._]idx[13][-.]ubyte(\.gz)?", re.IGNORECASE)
_MOST_CHANNELS = 4
_DAMAGED = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def read_npz(file: Path, layout: Layout) -> Dataset:
    try:
        with np.load(file, allow_pickle=False) as stored:
            arrays = {name: np.atleast_1d(stored[name]) for name in stored}
    except (*_DAMAGED, TypeError) as error:
        raise UserError(
            f"{file} is damaged, or holds Python objects besides arrays: {error}"
        ) from error
    named = [arrays.pop(key) for key in ("class_names", "label_names") if key in arrays]
    names = named[0].ravel().astype(str).tolist() if named else None
    known = {key: array for key, array in arrays.items() if _kind(key)}
    dataset = _from_named(known, file, "arrays in an .npz file", names)
    for key in arrays if layout.doubts_split else ():
        if not _kind(key) and (dataset.test is None or roles.may_hold_out(key)):
            raise UserError(
                f"{file} has the array {key}, which may be its split. Save x_train, y_train, "
                "x_test and y_test instead, or set data.split_column=none if it states no split."
            )
    return dataset


def read_idx(folder: Path) -> Dataset | None:
    """None if it has no such files, in itself or where torchvision puts them."""
    for place in filter(Path.is_dir, (folder, folder / "raw")):
        matches = (_IDX.fullmatch(file.name) for file in sorted(place.iterdir()))
        files = {f"{m[1]}_{m[2]}": place / m[0] for m in matches if m and (place / m[0]).is_file()}
        if files:
            return _from_named({name: _idx(f) for name, f in files.items()}, place, "IDX files")
    return None


def from_python(train: Any, test: Any) -> Dataset:
    """Each is a pair of arrays `(images, labels)`, or a sequence of `(image, label)`."""
    samples: list[Sample] = []
    for split, given in ({"train": train} | ({} if test is None else {"test": test})).items():
        try:
            if not (isinstance(given, tuple) and len(given) == 2) or isinstance(given[1], tuple):
                given = zip(*given, strict=True)
            pixels, labels = given
            samples += (own := _samples(pixels, labels, split, split))
            images.load(own[0].image)  # A wrong kind is named now.
        except UserError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"{split} must be (images, labels), or a sequence of (image, label): {error}."
            ) from error
    return base.assemble(samples, "The data from Python", "arrays from Python")


def doubt_about(examples: Examples) -> str | None:
    """Why the axes or the range of its arrays could be other than they were taken for."""
    items: Any = examples.source.items if isinstance(examples.source, Listed) else ()
    if not (items and isinstance(items[0], np.ndarray)):
        return None
    if min(items[0].shape[:2], default=0) <= _MOST_CHANNELS:
        return (
            f"An image array of shape {list(items[0].shape)} could have its channels on another "
            f"axis. Give images of over {_MOST_CHANNELS} pixels a side."
        )
    if all(np.max(item) <= 1 for item in items) and any(map(np.any, items)):
        return (
            "The images are uint8 with no value over 1, so black. If 1 is white, multiply by 255."
        )
    return None


def _from_named(
    arrays: Mapping[str, np.ndarray], source: Path, layout: str, names: list[str] | None = None
) -> Dataset:
    found: dict[tuple[str, str | None], str] = {}
    for name in arrays:
        if (other := found.setdefault((roles.read(name).role, _kind(name)), name)) != name:
            raise UserError(f"{source} has both {other} and {name}. Keep one data set there.")
    whole = [
        role
        for role in ("", "train", "test", "validation")
        if all((role, kind) in found for kind in _KINDS)
    ]
    if whole[:1] not in ([""], ["train"]) or whole[:2] == ["", "train"]:
        raise UserError(
            f"{source} must have images and labels, or x_train, y_train, x_test and y_test. "
            f"Of such names it has: {', '.join(arrays) or 'none'}."
        )
    if whole[2:]:
        warn(f"Testing on the test images in {source}, and not using the validation ones.")
    samples: list[Sample] = []
    for role, split in zip(whole, ("train", "test"), strict=False):
        samples += _samples(
            arrays[found[role, "images"]], arrays[found[role, "labels"]], split, source
        )
    return base.assemble(samples, str(source), layout, names)


def _samples(pixels: Any, labels: Any, split: Any, source: object) -> list[Sample]:
    labels = np.asarray(labels)
    labels = labels.astype(str) if labels.dtype.kind == "S" else labels
    if (
        labels.ndim == 2
        and labels.shape[1] > 1
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(axis=1) == 1).all()
    ):
        labels = labels.argmax(axis=1)
    if labels.size != len(pixels):
        raise UserError(
            f"{source} has {len(pixels):,} images, but labels of shape {list(labels.shape)}."
        )
    if labels.dtype.kind in "fb" and (labels == labels.round()).all():
        labels = labels.astype(int)
    rows = zip(_as_bytes(pixels, source), labels.ravel().tolist(), strict=True)
    return [Sample(image, label, split) for image, label in rows]


def _as_bytes(given: Iterable[Any], source: object) -> list[Any]:
    """Arrays become `[H, W]` or `[H, W, channels]` in uint8, all by the same scale."""
    items = [os.fsdecode(item) if isinstance(item, bytes | str) else item for item in given]
    arrays = {at: np.asarray(item) for at, item in enumerate(items) if hasattr(item, "ndim")}
    scaled = [array for array in arrays.values() if array.dtype != np.uint8 and array.size]
    low, high = np.min([0, *map(np.min, scaled)]), np.max([0, *map(np.max, scaled)])
    if not (low >= 0 and (high <= 1 or (high <= 255 and not any((a % 1).any() for a in scaled)))):
        raise UserError(
            f"The pixels of {source} run from {low:g} to {high:g}. Give them from 0 to 1, or as "
            "whole numbers from 0 to 255, and not normalised."
        )
    for at, array in arrays.items():
        if array.ndim == 3 and len(array) in (1, 3, 4) and array.shape[2] > _MOST_CHANNELS:
            array = array.transpose(1, 2, 0)
        if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
            raise UserError(
                f"The images of {source} must be [N, H, W] or [N, H, W, 1, 3 or 4], not "
                f"{[len(items), *array.shape]}."
            )
        if array.dtype != np.uint8:
            array = np.rint(array * (255.0 if high <= 1 else 1)).astype(np.uint8)
        items[at] = array
    return items


def _kind(name: str) -> str | None:
    return next((kind for kind in reversed(_KINDS) if _KINDS[kind] & set(roles.words(name))), None)


def _idx(file: Path) -> np.ndarray:
    """Two zero bytes, 8 for uint8, the number of axes, their big-endian sizes, and the values."""
    try:
        content = file.read_bytes()
        content = gzip.decompress(content) if file.suffix.lower() == ".gz" else content
        if content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as one does")
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (*_DAMAGED, IndexError) as error:
        raise UserError(f"{file} is damaged, or is no IDX file of bytes: {error}.") from error
