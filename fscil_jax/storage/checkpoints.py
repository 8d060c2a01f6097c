"""Orbax checkpoints of NumPy arrays, which load on any devices.

A list of checksums is written last, once the checkpoint has been read back. Without it a checkpoint
is unfinished; if it does not match, the checkpoint is damaged. Buckets are reached by copying a
local checkpoint, so one host can save by itself.
"""

import hashlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from fscil_jax.core import digests
from fscil_jax.core.errors import UserError
from fscil_jax.storage import files

_CHECKSUMS = "checksums.json"
_FROZEN, _FROZEN_BRANCHES = "frozen", ("backbone", "batch_stats")
_PLAIN_PATH = re.compile(r"(/[A-Za-z0-9_][A-Za-z0-9_.,=+-]*)+")


class DamagedError(UserError):
    pass


class FrozenWeights:
    """A backbone that sessions share, as one checkpoint beside theirs, which hold its digest.

    The last one stays in memory, so it is written or read once for all of them.
    """

    def __init__(self, parent: epath.Path) -> None:
        self._parent, self._digest = parent, ""
        self._leaves: dict[tuple[str, ...], Any] = {}

    def taken_from(self, tree: dict[str, Any]) -> dict[str, Any]:
        """What is left for a session's own checkpoint, once the backbone is safely stored."""
        backbone = {name: tree[name] for name in _FROZEN_BRANCHES}
        leaves, known = flatten_dict(backbone), self._leaves
        if leaves.keys() != known.keys() or any(leaves[path] is not known[path] for path in known):
            digest = digests.of_arrays(backbone)
            try:
                verify(self._folder(digest))
            except DamagedError:  # Or absent.
                save(self._folder(digest), backbone)
            self._digest, self._leaves = digest, leaves
        own = {name: branch for name, branch in tree.items() if name not in backbone}
        return own | {_FROZEN: np.frombuffer(bytes.fromhex(self._digest), np.uint8)}

    def added_to(self, tree: dict[str, Any]) -> dict[str, Any]:
        if _FROZEN not in tree:
            return tree
        if (digest := tree.pop(_FROZEN).tobytes().hex()) != self._digest:
            if not is_finished(folder := self._folder(digest)):
                raise DamagedError(f"The sessions' shared backbone, {folder}, is missing.")
            self._digest, self._leaves = digest, flatten_dict(load(folder))
        return unflatten_dict(self._leaves) | tree

    def _folder(self, digest: str) -> epath.Path:
        return self._parent / f"{_FROZEN}_{digest}"


def is_finished(folder: epath.Path) -> bool:
    return (folder / _CHECKSUMS).exists()


def save(folder: epath.Path, tree: dict[str, Any]) -> None:
    tree = unflatten_dict({path: np.asarray(leaf) for path, leaf in flatten_dict(tree).items()})
    with files.writing(folder), files.local_stand_in(folder) as local:
        for leftover in (folder, *Path(local).parent.glob(f"{local.name}.*")):
            files.remove(epath.Path(leftover))
        _check_room(local.parent, sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))
        with _checkpointer() as orbax, _plainly_named(local) as plain:
            orbax.save(plain, tree)
            if not _identical(tree, orbax.restore(plain)):
                raise OSError("it reads back differently")
        checksums = {}
        for file in sorted(filter(Path.is_file, Path(local).rglob("*"))):
            name = file.relative_to(local).as_posix()
            checksums[name] = _checksum(local / name)
            if local == folder:
                files.flush_to_disk(file)
            else:
                files.copy(local / name, folder / name)
        files.write_json(folder / _CHECKSUMS, checksums)


def load(folder: epath.Path, frozen: FrozenWeights | None = None) -> dict[str, Any]:
    with _verified(folder) as local, _checkpointer() as orbax, _plainly_named(local) as plain:
        tree = jax.tree.map(np.asarray, orbax.restore(plain))
    return (frozen or FrozenWeights(folder.parent)).added_to(tree)


def verify(folder: epath.Path) -> None:
    with _verified(folder):
        pass


@contextmanager
def _verified(folder: epath.Path) -> Iterator[epath.Path]:
    """A local folder with the checkpoint, whose checksums match."""
    with files.local_stand_in(folder) as local:
        try:
            for name, checksum in _checksums(folder).items():
                if name.startswith("/") or ".." in name.split("/"):
                    raise UserError(f"{name} is outside it")
                if local != folder:
                    files.copy(folder / name, local / name)
                if _checksum(local / name) != checksum:
                    raise UserError(f"{name} has changed")
        except (FileNotFoundError, UserError) as error:
            raise DamagedError(
                f"The checkpoint {folder} is damaged: {str(error).rstrip('.')}."
            ) from error
        yield local


@contextmanager
def _plainly_named(folder: epath.Path) -> Iterator[Path]:
    """Orbax reads its own path as a pattern and as a URL, so an odd one is reached by a link."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield Path(folder)
        return
    scratch = None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(dir=scratch) as place:
        (link := Path(place, "checkpoints")).symlink_to(folder.parent)
        yield link / folder.name


def _identical(saved: dict[str, Any], restored: dict[str, Any]) -> bool:
    ours, theirs = flatten_dict(saved), flatten_dict(restored)
    return ours.keys() == theirs.keys() and all(
        leaf.tobytes() == np.asarray(theirs[path]).tobytes() for path, leaf in ours.items()
    )


def _checksums(folder: epath.Path) -> dict[str, str]:
    if not (found := files.read_json(folder / _CHECKSUMS)) or not isinstance(found, dict):
        raise UserError(f"{_CHECKSUMS} lists no files")
    return found


def _check_room(folder: epath.Path, size: int) -> None:
    """Meet a full disk or quota here: Orbax's threads would each print a traceback."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(size + 2**19))


def _checkpointer() -> ocp.Checkpointer:
    """One that waits for no other host. Orbax's v1 API cannot do that: its saves always confer."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host_{host}"
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(file: epath.Path) -> str:
    with Path(file).open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
