"""What a run folder's files hold."""

from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import pydantic
from etils import epath
from jaxtyping import UInt64

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Options
from fscil_jax.core.trees import Tree
from fscil_jax.scores import metrics
from fscil_jax.storage import migrations

FORMAT = 3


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


class Results(pydantic.BaseModel):
    summary: _Summary
    sessions: list[_Figures] = pydantic.Field(min_length=1)


class _SessionTimes(pydantic.BaseModel):
    learning: float
    testing: float


class Times(pydantic.BaseModel):
    """`times.json`, in wall-clock seconds with compiling included.

    `base_training` includes that of the run that `init_from` names, and is None if it has no times.
    """

    devices: str
    base_training: float | None
    sessions: list[_SessionTimes]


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
