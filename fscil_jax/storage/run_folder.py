"""A run folder's layout, which docs/hardware.md describes."""

import io
import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pydantic
from etils import epath

from fscil_jax.core import paths
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError, look_up
from fscil_jax.core.resources import ZOO
from fscil_jax.core.trees import Tree
from fscil_jax.storage import checkpoints, files
from fscil_jax.storage.schemas import Calibration, Manifest, Results, Seen, Times, parse_manifest

ZOO_PREFIX = "zoo:"
_SAVING = ".saving"  # While it is there, the checkpoints are those of a save that did not finish.
_SAVED_FIRST = (
    "checkpoints",
    *(name + end for name in ("calibration.json", "seen.npz") for end in ("", files.PARTIAL)),
)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._zoo_name = os.fspath(path) if os.fspath(path).startswith(ZOO_PREFIX) else None
        if self._zoo_name:
            shipped = {
                ZOO_PREFIX + file.parent.name: file.parent for file in ZOO.glob("*/run.json")
            }
            path = look_up("base session", self._zoo_name, shipped)
        self.path = paths.locate(path)
        self._frozen = checkpoints.FrozenWeights(self.path / "checkpoints")

    def __str__(self) -> str:
        return self._zoo_name or os.fspath(self.path)

    @property
    def shipped(self) -> bool:
        """Whether it is part of the package, and so must never be written to."""
        return self._zoo_name is not None

    def shipped_command(self) -> str:
        """The command that makes a whole run from this shipped base session."""
        command = files.read_json(self.path / "provenance.json")["command"]
        return f"{command} --config.init_from={self}"

    @property
    def holds_run(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def holds_work(self) -> bool:
        """Whether its run has saved anything. Until then, another may take its place."""
        return self.holds_run and bool(
            _names(self.path / "checkpoints")
            or self._snapshots()
            or (self.path / "results.json").exists()
        )

    def runs_within(self, depth: int) -> list["RunFolder"]:
        """Down to so many levels, by name. Not a glob, which reads brackets in the path too."""
        if not (depth and self.path.is_dir()) or self.holds_run:
            return []
        children = (RunFolder(self.path / name) for name in sorted(_names(self.path)))
        return [
            run
            for child in children
            if child.path.is_dir()
            for run in ([child] if child.holds_run else child.runs_within(depth - 1))
        ]

    def check_vacant(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self} is a file. Choose a new folder.")
        # What a command killed before its first write leaves, and what file managers do.
        ours = {f"run.json{files.PARTIAL}"}
        if (self.path / _SAVING).exists():
            ours |= set(_SAVED_FIRST)
        if any(name not in ours and not name.startswith(".") for name in _names(self.path)):
            raise UserError(
                f"{self} is not empty, and nothing in it will be overwritten. Choose a new folder."
            )

    def create(self) -> None:
        if self.shipped:
            raise UserError(f"{self} is part of the package. Name it with --config.init_from.")
        files.make_folder(self.path)

    def begin(self, manifest: Manifest) -> None:
        """Start a run, without what a killed save or a run that saved nothing has left."""
        for name in (*_SAVED_FIRST, "snapshots", "tensorboard", "times.json", _SAVING):
            files.remove(self.path / name)
        self.write_manifest(manifest)

    def read_manifest(self) -> Manifest:
        if not self.holds_run:
            raise UserError(f"{self} is not a run folder: it has no run.json.")
        file = self.path / "run.json"
        return parse_manifest(files.read_json(file), file)

    def write_manifest(self, manifest: Manifest) -> None:
        files.write_json(self.path / "run.json", manifest.model_dump(mode="json"))

    def _read(self, name: str, schema: type[pydantic.BaseModel], advice: str = "") -> Tree | None:
        """The contents of a JSON file, if it is there."""
        if not (file := self.path / name).exists():
            return None
        try:
            schema.model_validate(contents := files.read_json(file))
        except pydantic.ValidationError as error:
            raise UserError(f"{file} is damaged. Remove it{advice}.") from error
        return contents

    def read_results(self) -> Tree | None:
        return self._read("results.json", Results, ", and repeat the run's command to test again")

    def finished_results(self) -> Tree | None:
        """Its results, if every session has been tested."""
        results = self.read_results() if self.holds_run else None
        finished = results and len(results["sessions"]) == len(self.read_manifest().sessions)
        return results if finished else None

    def write_results(self, results: Tree) -> None:
        files.write_json(self.path / "results.json", results)

    def read_times(self) -> Tree | None:
        return self._read("times.json", Times)

    def write_times(self, times: Tree) -> None:
        files.write_json(self.path / "times.json", times)

    def read_calibration(self) -> Calibration | None:
        found = self._read("calibration.json", Calibration, ", and use fscil calibrate")
        return Calibration(**found) if found else None

    def write_calibration(self, calibration: Calibration | None) -> None:
        if calibration:
            files.write_json(self.path / "calibration.json", calibration.model_dump())

    def read_seen(self) -> Seen | None:
        file = self.path / "seen.npz"
        try:
            return Seen(**np.load(io.BytesIO(file.read_bytes()))) if file.exists() else None
        except (zipfile.BadZipFile, EOFError, TypeError, ValueError) as error:
            raise UserError(f"{file} is damaged. Remove it.") from error

    def write_seen(self, seen: Seen | None) -> None:
        if seen:
            np.savez(contents := io.BytesIO(), base=seen.base, shots=seen.shots)
            files.write(self.path / "seen.npz", contents.getvalue())

    # One checkpoint a session.

    def saved_sessions(self) -> list[int]:
        return [session for (session,) in _finished(self.path / "checkpoints", r"session_(\d+)")]

    def save_session(self, session: int, params: Tree, *, frozen: bool = False) -> None:
        """A `frozen` backbone is stored once for all sessions."""
        own = self._frozen.taken_from(params) if frozen else params
        checkpoints.save(self._session(session), own)

    def save_learner(
        self,
        manifest: Manifest,
        params: Tree,
        calibration: Calibration | None,
        seen: Seen | None = None,
    ) -> None:
        """Fill a vacant folder. If that fails it is left vacant, so the command can be repeated."""
        files.write(self.path / _SAVING, b"")
        try:
            self._remove_learner()
            self.save_session(len(manifest.sessions) - 1, params)
            self.write_calibration(calibration)
            self.write_seen(seen)
            self.write_manifest(manifest)
        except BaseException:
            self._remove_learner()
            raise
        (self.path / _SAVING).unlink()

    def _remove_learner(self) -> None:
        for name in _SAVED_FIRST:
            files.remove(self.path / name)

    def load_session(self, session: int) -> Tree:
        return checkpoints.load(self._session(session), self._frozen)

    def newest_session(self) -> tuple[int, Tree] | None:
        """The last session whose checkpoint is intact."""
        return _first_intact(
            (session, self._session(session)) for session in self.saved_sessions()[::-1]
        )

    def has_damage(self) -> bool:
        """Whether any checkpoint fails its checksums. One that was removed is no damage."""
        try:
            for name in _names(folder := self.path / "checkpoints"):
                if checkpoints.is_finished(folder / name):
                    checkpoints.verify(folder / name)
        except checkpoints.DamagedError:
            return True
        return False

    def check_sessions_before(self, session: int) -> None:
        """Refuse a damaged one. To make it again would be to replace all that follow."""
        for folder in map(self._session, range(session)):
            try:
                if folder.exists():
                    checkpoints.verify(folder)
            except checkpoints.DamagedError as error:
                raise UserError(
                    f"{error} The later sessions still load. Restore it from a copy, remove it to "
                    "do without it, or start again in another --workdir."
                ) from error

    def check_none_is_intact(self) -> None:
        """Where no session loads, one that is intact lacks only the backbone that they share."""
        for folder in map(self._session, self.saved_sessions()):
            with suppress(checkpoints.DamagedError):
                checkpoints.verify(folder)
                raise UserError(
                    f"{folder} is intact, and to train again would replace it. Copy the frozen_ "
                    "folder beside it from any run of the same backbone and view.size, or start "
                    "again in another --workdir."
                )

    def _session(self, session: int) -> epath.Path:
        return self.path / "checkpoints" / f"session_{session:02d}"

    # Snapshots inside a session, kept until the run ends.

    def save_snapshot(self, position: tuple[int, int, int], tree: Tree) -> None:
        """`position` is (session, stage, step). One earlier snapshot stays, in case of damage."""
        checkpoints.save(self._snapshot(position), tree)
        earlier = [other for other in self._snapshots() if other < position]
        keep = {self._snapshot(kept).name for kept in (*earlier[-1:], position)}
        for name in set(_names(self.path / "snapshots")) - keep:
            files.remove(self.path / "snapshots" / name)

    def newest_snapshot(self, session: int) -> tuple[tuple[int, ...], Tree] | None:
        return _first_intact(
            (p, self._snapshot(p)) for p in self._snapshots()[::-1] if p[0] == session
        )

    def remove_snapshots(self) -> None:
        files.remove(self.path / "snapshots")

    def _snapshots(self) -> list[tuple[int, ...]]:
        return _finished(self.path / "snapshots", r"session_(\d+)_stage_(\d+)_step_(\d+)")

    def _snapshot(self, position: tuple[int, ...]) -> epath.Path:
        return self.path / "snapshots" / "session_{:02d}_stage_{}_step_{:07d}".format(*position)


def _names(folder: epath.Path) -> list[str]:
    # A folder that was made in the Cloud Console lists itself.
    return [child.name for child in folder.iterdir() if child != folder] if folder.exists() else []


def _finished(folder: epath.Path, pattern: str) -> list[tuple[int, ...]]:
    matches = filter(None, (re.fullmatch(pattern, name) for name in _names(folder)))
    return sorted(
        tuple(map(int, m.groups())) for m in matches if checkpoints.is_finished(folder / m.string)
    )


def _first_intact(candidates: Iterable[tuple[Any, epath.Path]]) -> tuple[Any, Tree] | None:
    for key, folder in candidates:
        try:
            return key, checkpoints.load(folder)
        except checkpoints.DamagedError as error:
            warn(f"{error} Falling back to what was saved before it.")
    return None
