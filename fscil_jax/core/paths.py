"""Paths that may be local or in a bucket."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etils import epath

from fscil_jax.core.errors import UserError

_CREDENTIALS = "Off Google Cloud, sign in with: gcloud auth application-default login"


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise on `~photos`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def same(path: str | None, other: str | None) -> bool:
    """Whether both are given, and are spellings of one place."""

    def spelling(given: str) -> str:
        return given.rstrip("/") if is_remote(given) else os.path.realpath(expanded(given))

    return bool(path and other and spelling(path) == spelling(other))


def locate(path: str | os.PathLike[str]) -> epath.Path:
    """An absolute path. A bucket is tried at once, so that a missing permission is one message."""
    if not is_remote(path):
        return epath.Path(expanded(path).absolute())
    try:
        (located := epath.Path(path)).exists()
    except ImportError as error:
        raise UserError(f"{path} needs gcsfs. Install it: pip install gcsfs") from error
    except Exception as error:  # The storage libraries' errors share no base class.
        raise UserError(f"Cannot reach {path}: {error}. Check its name. {_CREDENTIALS}") from error
    return located


@contextmanager
def temporary_space() -> Iterator[None]:
    """Around writes to temporary files, whose errors name no place."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
            "Make room there, or set TMPDIR to a folder on a larger disk."
        ) from error


def check_writable(path: str | os.PathLike[str]) -> None:
    """Before the work, whether its result could be saved there."""
    if is_remote(path):
        return _check_bucket(epath.Path(path))
    place = expanded(path).absolute()
    nearest = next(folder for folder in (place, *place.parents) if folder.exists())
    try:
        tempfile.TemporaryFile(
            dir=nearest.parent if nearest == place and place.is_file() else nearest
        ).close()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror} ({nearest}).") from error


def _check_bucket(folder: epath.Path) -> None:
    try:
        (probe := folder / f".probe-{uuid.uuid4().hex}").write_bytes(b"")
        probe.unlink()
    except Exception as error:  # The storage libraries' errors share no base class.
        raise UserError(
            f"Cannot write {folder}: {error}. "
            f"Check that the bucket exists, and that this account may write to it. {_CREDENTIALS}"
        ) from error
