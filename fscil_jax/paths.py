"""Paths that may be local or in a bucket."""

import os
from pathlib import Path

from etils import epath

from fscil_jax.errors import UserError


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def locate(path: str | os.PathLike[str]) -> epath.Path:
    """An absolute path. A bucket is tried at once, so that a missing permission is one message."""
    if not is_remote(path):
        return epath.Path(Path(path).expanduser().absolute())
    try:
        (located := epath.Path(path)).exists()
    except ImportError as error:
        raise UserError(f"{path} needs gcsfs. Install it: pip install gcsfs") from error
    except Exception as error:  # The storage libraries' errors share no base class.
        raise UserError(
            f"Cannot reach {path}: {error}. Check its name and your credentials."
        ) from error
    return located
