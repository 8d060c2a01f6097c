"""Fetching the files in third_party/manifest.json. Each arrives checked, or not at all."""

import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import filelock
import pooch

from fscil_jax.console import say
from fscil_jax.errors import UserError
from fscil_jax.machine import cache_folder
from fscil_jax.resources import THIRD_PARTY


def manifest() -> dict[str, Any]:
    return json.loads((THIRD_PARTY / "manifest.json").read_text())


def archive(name: str, folder: Path, advice: str) -> None:
    """Download a data set's archive, and unpack the `folder` that it holds."""
    entry = manifest()["archives"][name]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.exists():  # Another command got there first.
            return
        say(f"Downloading {entry['url']} into {folder}")
        file = folder.with_name(f"{folder.name}.download")
        _fetch(entry["url"], entry["checksum"], file, f"{folder} is missing", advice, progress=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unpacking") as scratch:
            with tarfile.open(file) as packed:
                packed.extractall(scratch, filter="data")
            (Path(scratch) / folder.name).rename(folder)
        file.unlink()


def official_list(name: str, folder: str | None) -> Path | None:
    """A file such as `cub200/session_2.txt`: from the user's `folder`, or else from its source."""
    if folder is not None:
        places = (Path(folder).expanduser() / place for place in (name, Path(name).name))
        return next(filter(Path.exists, places), None)
    lists, file = manifest()["shot_lists"], cache_folder() / "shot_lists" / name
    advice = (
        f"Put it and the other lists in {file.parent}, name their folder with "
        "data.shot_lists, or draw other shots with protocol.shots=seeded."
    )
    _fetch(
        lists["url"] + name,
        lists["checksums"][name],
        file,
        f"The official list {name} is missing",
        advice,
    )
    return file


def missing_list(name: str, folder: str | None) -> UserError:
    source = manifest()["shot_lists"]["url"] + name
    return UserError(f"data.shot_lists has no {Path(name).name}. Save {source} in {folder}.")


def _fetch(
    url: str, checksum: str, file: Path, missing: str, advice: str, *, progress: bool = False
) -> None:
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, checksum, fname=file.name, path=file.parent, progressbar=progress)
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise UserError(f"{missing}, and downloading {url} failed ({cause}). {advice}") from error
    except ValueError as error:
        raise UserError(
            f"{missing}, and what {url} sent does not have the checksum {checksum}. {advice}"
        ) from error
