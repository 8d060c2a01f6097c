"""A run folder's layout, which docs/hardware.md describes."""

import io
import os
import re
import zipfile
from collections.abc import Iterable
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import pydantic
from etils import epath
from jaxtyping import UInt64

from fscil_jax.core import paths
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError, look_up
from fscil_jax.core.options import Options
from fscil_jax.core.resources import ZOO
from fscil_jax.core.trees import Tree
from fscil_jax.scores import metrics
from fscil_jax.storage import checkpoints, files, migrations

FORMAT = 3
ZOO_PREFIX = "zoo:"
_SAVING = ".saving"  # While it is there, the checkpoints are those of a save that did not finish.
_SAVED_FIRST = (
    "checkpoints",
    *(name + end for name in ("calibration.json", "seen.npz") for end in ("", files.PARTIAL)),
)


class SessionRecord(Options):
    """One session's classes and, after the base session, the ids of the images that taught them."""

    class_names: tuple[str, ...]
    shots: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()  # Of each class's images. Earlier releases kept none.

    @property
    def sizes(self) -> tuple[int, ...]:
        """The `counts`, or what the shots say of them. 0 stands for unknown."""
        classes = len(self.class_names)
        return self.counts or (len(self.shots) // max(1, classes),) * classes


class Calibration(Options):
    """`calibration.json`. Below the `threshold`, a top score is taken for an unknown class."""

    temperature: pydantic.PositiveFloat
    threshold: float
    images: int
    classes: tuple[str, ...] = ()  # Those that it was fitted for. Earlier releases kept none.


class Seen(NamedTuple):
    """`seen.npz`: a short digest of each image that a learner has learnt from."""

    base: UInt64[np.ndarray, " k"]
    shots: UInt64[np.ndarray, " m"]


def _versions() -> dict[str, str]:
    packages = ("fscil-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")
    return {name: metadata.version(name) for name in packages}


class Manifest(Options):
    """`run.json`: all that is needed, beside a checkpoint, to rebuild a model.

    Attributes:
        code: which source of this library made the run.
        devices: those on which it began.
        left_open: the fields that its command left at "auto". `config` has their values.
        weights_commit: on the hub. `weights_hash` identifies those in a local file or folder.
        plugins: a hash of each one's code.
        split_hash: of which image has which label and role. `base_hash` is the base session's.
        by_content: whether those follow the images' bytes. In formats 1 and 2 they follow the
            names, and `sample_colours` has the mean colours of a dozen images.
        names_hash: that of the names, for comparing with a run of those formats.
        base_pixel_hash: of CIFAR-100, whose copies encode their images differently.
        image_copy: how the data differs from that of published figures, such as "84 px".
        base_config: of the run that trained the base session, if another did.
        extended: whether it was saved from a `Learner`, and so has one checkpoint only.
    """

    format: int = FORMAT
    versions: dict[str, str] = pydantic.Field(default_factory=_versions)
    code: dict[str, str] = pydantic.Field(default_factory=dict)
    devices: str | None = None
    config: Tree
    left_open: tuple[str, ...] = ()
    architecture: Tree
    weights_commit: str | None = None
    weights_hash: str | None = None
    plugins: dict[str, str] = pydantic.Field(default_factory=dict)
    shots: str
    split_hash: str
    base_hash: str
    by_content: bool = True
    sample_colours: tuple[float, ...] = ()
    names_hash: str
    base_names_hash: str
    base_pixel_hash: str | None = None
    image_copy: str | None = None
    base_config: Tree | None = None
    extended: bool = False
    sessions: tuple[SessionRecord, ...] = pydantic.Field(min_length=1)


class _Config(pydantic.BaseModel):
    """What is read of a stored config before `Settings` checks it all."""

    method: str
    head: str
    data: Tree
    protocol: Tree
    view: Tree
    backbone: Tree
    train: Tree


class _Summary(pydantic.BaseModel):
    headline: str
    split_hash: str
    last_accuracy: float


class _Figures(pydantic.BaseModel):
    accuracy: float
    scores: dict[str, Tree]


class _Results(pydantic.BaseModel):
    summary: _Summary
    sessions: list[_Figures] = pydantic.Field(min_length=1)


class _SessionTimes(pydantic.BaseModel):
    learning: float
    testing: float


class _Times(pydantic.BaseModel):
    devices: str
    base_training: float | None
    sessions: list[_SessionTimes]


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
        ours = {
            f"run.json{files.PARTIAL}",
        }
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

    def read_results(self) -> Tree | None:
        file = self.path / "results.json"
        if not file.exists():
            return None
        try:
            _Results.model_validate(results := files.read_json(file))
        except pydantic.ValidationError as error:
            raise UserError(
                f"{file} is damaged. Remove it, and repeat the run's command to test again."
            ) from error
        return results

    def finished_results(self) -> Tree | None:
        """Its results, if every session has been tested."""
        results = self.read_results() if self.holds_run else None
        finished = results and len(results["sessions"]) == len(self.read_manifest().sessions)
        return results if finished else None

    def write_results(self, results: Tree) -> None:
        files.write_json(self.path / "results.json", results)

    def read_times(self) -> Tree | None:
        """`times.json`, which has wall-clock seconds, compiling included.

        It has the `devices`, the `learning` and `testing` of each of the `sessions` so far, and
        `base_training`. That includes the training of the run that `init_from` names, and is None
        if that run has no times.
        """
        file = self.path / "times.json"
        if not file.exists():
            return None
        try:
            return _Times.model_validate(files.read_json(file)).model_dump()
        except pydantic.ValidationError as error:
            raise UserError(f"{file} is damaged. Remove it.") from error

    def write_times(self, times: Tree) -> None:
        files.write_json(self.path / "times.json", times)

    def read_calibration(self) -> Calibration | None:
        file = self.path / "calibration.json"
        try:
            return Calibration.model_validate(files.read_json(file)) if file.exists() else None
        except pydantic.ValidationError as error:
            raise UserError(f"{file} is damaged. Remove it, and use fscil calibrate.") from error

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


def parse_manifest(fields: Any, file: epath.Path) -> Manifest:
    """From the contents of a run.json of any format."""
    try:
        if fields["format"] > FORMAT:
            raise UserError(
                f"{file} has format {fields['format']}; this fscil-jax reads up to {FORMAT}. "
                "Upgrade it."
            )
        manifest = Manifest.model_validate(migrations.migrated(fields))
        _Config.model_validate(manifest.config)
        return manifest
    except (pydantic.ValidationError, AttributeError, LookupError, TypeError) as error:
        raise UserError(f"{file} is damaged, or is not from fscil-jax.") from error


def assemble_results(manifest: Manifest, headline: str, sessions: list[metrics.Figures]) -> Tree:
    """The contents of `results.json`. It holds no times, so equal runs write equal files."""
    context = {
        "headline": headline,
        "tested_on": "validation" if manifest.config["protocol"]["validation"] else "test",
        "shots": manifest.shots,
        "split_hash": manifest.split_hash,
    }
    return {
        "format": manifest.format,
        "summary": metrics.summarise(sessions) | context,
        "sessions": sessions,
    }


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
