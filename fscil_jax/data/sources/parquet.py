"""Image data sets as the Hugging Face hub stores them."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError, unknown
from fscil_jax.data.cache import Spool
from fscil_jax.data.dataset import Dataset, Spooled
from fscil_jax.data.sources import accounting, base, roles
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.tree import Folder, is_image_name

_WITHHELD = {None, -1}


def read_folder(root: Folder, layout: Layout, *, for_run: bool) -> Dataset | None:
    """The files near the top, or else at any depth. None if none has images."""
    found = sorted(file for file in root.other_files() if file.suffix == ".parquet")
    near = [file for file in found if Path(root.path) in file.parents[:2]]
    choices = (near,) if layout.as_released else (near, found)
    files = next((own for own in choices if any(map(_may_hold_images, own))), None)
    if not files and root.count():
        return None
    dataset = read(files := files or found, layout)
    if for_run and dataset.test is None and layout.doubts_split:
        unread = set(root.other_files(hidden=True)) - set(files)
        accounting.check_files(sorted(unread), [], root, drawing=True)
    return dataset


def _may_hold_images(file: Path) -> bool:
    try:
        return any("binary" in str(field.type) for field in parquet.read_schema(file))
    except pyarrow.ArrowException:
        return True  # Reading it will say that it is damaged.


def read(files: list[Path], layout: Layout) -> Dataset:
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(roles.of_file(file) if len(files) > 1 else "", []).append(file)
    for name, group in groups.items():
        # Shards differ in their numbers alone. The hub adds a hash to some.
        kinds = {(f.parent, re.sub(r"-\d+-of-.*|\d+", "", f.stem)): f for f in group}
        if len(kinds) > 1 or (not name and "train" in groups):
            one, other = [*kinds.values(), *groups.get("train", ())][:2]
            layout.refuse(
                f"{one} and {other} may be different splits or data sets. Name one folder as "
                "data.path, put train or test in the files' names, or leave some out with a "
                f"pattern such as data.ignore='{re.sub(r'[-.].*', '', other.name)}*'."
            )
    try:
        return _read(groups, layout)
    except pyarrow.ArrowException as error:
        raise UserError(f"A parquet file in {files[0].parent} is damaged: {error}") from error


def _read(groups: dict[str, list[Path]], layout: Layout) -> Dataset:
    if not (trained := groups.get("train") or groups.get("")):
        raise UserError(f"There is no parquet file for training beside {min(groups.values())[0]}.")
    image, label, names = _columns(trained[0], layout)
    split_column = _split_column(trained[0], layout)
    tests = (groups.get(role, []) for role in ("test", "validation"))
    tested = next((own for own in tests if any({*_values(f, label)} - _WITHHELD for f in own)), [])
    if unused := sorted({f for files in groups.values() for f in files} - {*trained, *tested}):
        warn(f"Not using {', '.join(file.name for file in unused[:10])}.")
    samples: list[base.Sample] = []

    def contents(file: Path) -> Iterator[bytes]:
        """Those of the images in use, whose samples are noted on the way."""
        if _columns(file, layout)[2] != names:
            raise UserError(
                f"{file} numbers its classes differently from {trained[0]}. "
                "Save both with the same class names."
            )
        splits: Iterable[Any] = repeat("test" if file in tested else "train")
        if split_column and file in trained and not (tested and layout.as_released):
            splits = _splits(file, split_column)
        batches = parquet.ParquetFile(file).iter_batches(256, columns=[image, label])
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, (row, split) in enumerate(zip(rows, splits, strict=False)):
            content = row[image]["bytes"] if isinstance(row[image], dict) else row[image]
            if split and row[label] not in _WITHHELD:
                if content is None:
                    raise _only_paths(file, image)
                name = f"{file.parent.name}/{file.name}/{number:08d}"
                samples.append(base.Sample("", row[label], split, name))
                yield content

    spool = Spool(content for file in trained + tested for content in contents(file))
    if layout.doubts_split and all(sample.split == "train" for sample in samples):
        _check_unread(trained, image, label)
    store = Spooled(spool, [str(sample.id) for sample in samples])
    how = f"parquet files, with labels from the column {label}"
    return base.assemble(samples, str(trained[0]), how, names, store)


def _values(file: Path, column: str) -> list[Any]:
    """There are none if the file lacks that column."""
    if column not in parquet.read_schema(file).names:
        return []
    return parquet.read_table(file, columns=[column])[column].to_pylist()


def _only_paths(file: Path, column: str) -> UserError:
    return UserError(
        f"The column {column} of {file} holds no images' bytes. If it holds their paths, save the "
        "table as a CSV file and name that as data.path. Otherwise set data.path_column."
    )


def _check_unread(files: list[Path], image: str, label: str) -> None:
    """The other columns and the images' own names, before a split is drawn."""
    schema = parquet.read_schema(files[0])
    plain = [f.name for f in schema if f.name != image and not f.type.num_fields]
    named = [f"{image}.path"] if "path" in str(schema.field(image).type) else []
    table = parquet.read_table(files, columns=plain + named, partitioning=None)
    labels = table[label].to_pylist()
    for heading, column in zip(plain + named, table.columns, strict=True):
        values = column.to_pylist()
        accounting.check_column(heading, values, labels, files[0])
        rows = ((str(v).replace("/", " "), str(c)) for v, c in zip(values, labels, strict=True))
        accounting.check_names([Entry(name, c, name) for name, c in rows if is_image_name(name)])


def _split_column(file: Path, layout: Layout) -> str | None:
    headings = parquet.read_schema(file).names
    if layout.split_column not in (None, "none", *headings):
        raise UserError(f"In {file}: {unknown('column', str(layout.split_column), headings)}")
    usual = next((name for name in headings if name.lower() == "split"), None)
    return None if layout.split_column == "none" else layout.split_column or usual


def _splits(file: Path, column: str) -> Iterable[Any]:
    """Each row's: train, test, or None for validation rows where there are test ones too."""
    words = list(map(str, parquet.read_table(file, columns=[column])[column].to_pylist()))
    role_of = {word: roles.read(word).role for word in set(words)}
    if odd := [word for word, role in role_of.items() if not role]:
        raise UserError(
            f"{file} has the split {odd[0]!r}. Write train or test, or set data.split_column=none."
        )
    split_of = {"train": "train", "test" if "test" in role_of.values() else "validation": "test"}
    return [split_of.get(role_of[word]) for word in words]


def _columns(file: Path, layout: Layout) -> tuple[str, str, list[str] | None]:
    """The image's, the label's, and the class names that the hub keeps with the latter."""
    schema = parquet.read_schema(file)
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    described = {k: v for k, v in about.get("features", {}).items() if isinstance(v, dict)}

    def column(field: str, stated: str | None, kind: str, usual: tuple[str, ...]) -> str:
        if stated and stated not in schema.names:
            raise UserError(f"In {file}: {unknown('column', stated, schema.names)}")
        typed = [name for name in described if described[name].get("_type") == kind]
        found = [stated] if stated else [n for n in schema.names if n.lower() in usual] or typed
        if len(found) != 1:
            raise UserError(
                f"Set data.{field} to one of the columns of {file}: "
                f"{', '.join(found or schema.names)}."
            )
        return found[0]

    image = column("path_column", layout.path_column, "Image", ("image", "img"))
    label = column("label_column", layout.stated_label, "ClassLabel", ("label", "labels", "class"))
    if str(schema.field(label).type).startswith(("list", "struct", "large_list")):
        raise UserError(
            f"The column {label} of {file} has several values a row. Set data.label_column."
        )
    if "binary" not in str(schema.field(image).type):
        raise _only_paths(file, image)
    return image, label, described.get(label, {}).get("names")
