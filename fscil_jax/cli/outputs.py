"""Files that a command makes. None replaces one that exists, which could be one of the photos."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etils import epath

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.storage import files


def check_new_file(path: str, flag: str, *suffixes: str) -> None:
    if Path(path).suffix.lower() not in suffixes or paths.expanded(path).exists():
        raise UserError(
            f"{flag} must name a new {' or '.join(suffixes)} file, which {path} is not."
        )
    paths.check_writable(path)


@contextmanager
def new_file(out: str, contents: bytes) -> Iterator[None]:
    """It stays only if all goes well, since a command that finds it there is refused."""
    path = epath.Path(paths.expanded(out))
    try:
        files.make_folder(path.parent)
        files.write(path, contents)
        yield
    except BaseException:
        for left in filter(Path.exists, (Path(path), Path(f"{path}{files.PARTIAL}"))):
            left.unlink()
        raise
