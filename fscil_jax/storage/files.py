"""Writing so that a kill or a full disk leaves the old file or the new one, never a mixture."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etils import epath

from fscil_jax.core.console import say
from fscil_jax.core.errors import UserError
from fscil_jax.core.paths import is_remote

PARTIAL = ".partial"


@contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    """Turn a failed write into advice. TensorStore raises `ValueError`, and gcsfs anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not (is_remote(path) or isinstance(error, OSError | ValueError)):
            raise
        cause = getattr(error, "strerror", None) or str(error).split(" [")[0]
        raise UserError(
            f"Cannot write {path}: {cause}. If the disk is full, make room and repeat the command; "
            "what was saved before is intact."
        ) from error


def write_json(path: epath.Path, value: Any) -> None:
    write(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def write(path: epath.Path, content: bytes) -> None:
    with writing(path):
        if is_remote(path):
            path.write_bytes(content)  # An object appears whole or not at all.
            return
        partial = Path(f"{path}{PARTIAL}")
        partial.write_bytes(content)
        flush_to_disk(partial)
        partial.replace(path)


def write_output(path: epath.Path, content: bytes, mark: bytes) -> None:
    """In a user's folder. Another file there is kept under a number, unless it has our `mark`."""
    if path.is_file() and (former := path.read_bytes()) != content and mark not in former:
        names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
        write(kept := next(name for name in names if not name.exists()), former)
        say(f"The former {path} had other contents, and is now {kept.name}.")
    write(path, content)


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_text())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def flush_to_disk(file: Path) -> None:
    """A preempted machine loses what is only in its page cache."""
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


def make_folder(folder: epath.Path) -> None:
    with writing(folder):
        if not is_remote(folder):  # A bucket has none.
            folder.mkdir(parents=True, exist_ok=True)


def remove(folder: epath.Path) -> None:
    if folder.exists():
        folder.rmtree()


def copy(source: epath.Path, target: epath.Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(source.read_bytes())


@contextmanager
def local_stand_in(folder: epath.Path) -> Iterator[epath.Path]:
    """`folder` itself if it is local, or else a path in a temporary folder."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield epath.Path(scratch) / folder.name
