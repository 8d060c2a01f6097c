"""Fetching the files in third_party/manifest.json. Each arrives checked, or not at all."""

import hashlib
import json
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import filelock
import requests

from fscil_jax.core.console import progress, say
from fscil_jax.core.errors import UserError
from fscil_jax.core.machine import cache_folder
from fscil_jax.core.paths import expanded
from fscil_jax.core.resources import THIRD_PARTY

TRIES = 5  # In a row that bring nothing new.
FIRST_WAIT_SECONDS = 1.0
_SILENCE_SECONDS = 60


def manifest() -> dict[str, Any]:
    return json.loads((THIRD_PARTY / "manifest.json").read_text())


def archive(name: str, folder: Path, advice: str) -> None:
    """Download a data set's archive, and unpack the `folder` that it holds."""
    entry = manifest()["archives"][name]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.exists():  # Another command got there first.
            return
        file = folder.with_name(Path(urlsplit(entry["url"]).path).name)
        if by_hand := file.exists():
            if not _matches(file, entry["checksum"]):
                raise UserError(
                    f"{file} does not have the checksum {entry['checksum']}. "
                    "Remove it, or fetch it again."
                )
        else:
            say(f"Downloading {entry['url']} into {folder}")
            advice += f" Or save the archive as {file}."
            _fetch(entry["url"], entry["checksum"], file, f"{folder} is missing", advice)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unpacking") as scratch:
            with tarfile.open(file) as packed:
                # Python before 3.11.4 has no filter. The checksum has vouched for the archive.
                packed.extraction_filter = getattr(tarfile, "data_filter", None)
                packed.extractall(scratch)
            (Path(scratch) / folder.name).rename(folder)
        if not by_hand:
            file.unlink()


def official_list(name: str, folder: str | None) -> Path | None:
    """A file such as `cub200/session_2.txt`: from the user's `folder`, or else from its source."""
    if folder is not None:
        places = (expanded(folder) / place for place in (name, Path(name).name))
        return next(filter(Path.exists, places), None)
    lists, file = manifest()["shot_lists"], cache_folder() / "shot_lists" / name
    advice = (
        f"Put it and the other lists in {file.parent}, name their folder with "
        "data.shot_lists, or draw other shots with protocol.shots=seeded."
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.with_name(".lock")):
        if not (file.exists() and _matches(file, lists["checksums"][name])):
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


def _fetch(url: str, checksum: str, file: Path, missing: str, advice: str) -> None:
    """What has arrived stays beside `file`, for the next try or the next command to continue."""
    partial = file.with_name(f"{file.name}.partial")
    failures = most = 0
    while True:
        try:
            _continue(url, partial)
            break
        except requests.RequestException as error:
            arrived = partial.stat().st_size if partial.exists() else 0
            failures, most = 1 if arrived > most else failures + 1, max(most, arrived)
            status = error.response.status_code if error.response is not None else None
            if failures == TRIES or (status in range(400, 500) and status not in (408, 429)):
                cause = f"HTTP {status}" if status else type(error).__name__
                raise UserError(
                    f"{missing}, and downloading {url} failed ({cause}). {advice}"
                ) from error
            time.sleep(FIRST_WAIT_SECONDS * 2 ** (failures - 1))
    if not _matches(partial, checksum):
        partial.unlink()
        raise UserError(
            f"{missing}, and what {url} sent does not have the checksum {checksum}. {advice}"
        )
    partial.replace(file)


def _continue(url: str, partial: Path) -> None:
    start = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=_SILENCE_SECONDS) as response:
        if start and response.status_code == requests.codes.range_not_satisfiable:  # It is whole.
            return
        response.raise_for_status()
        start *= response.status_code == requests.codes.partial_content  # Not every server resumes.
        total = start + int(response.headers.get("Content-Length", 0))
        with (
            partial.open("ab" if start else "wb") as out,
            progress("Downloading", total, unit="B", done=start) as bar,
        ):
            for piece in response.iter_content(2**16):
                bar.update(out.write(piece))


def _matches(file: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    with file.open("rb") as content:
        return hashlib.file_digest(content, algorithm).hexdigest() == expected
