"""A config, read and checked once, as frozen objects."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import pydantic
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

import fscil_jax.methods  # noqa: F401  It registers the built-in parts.
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.console import say
from fscil_jax.core.errors import UserError, unknown
from fscil_jax.core.options import Affects, Incidental, Options, Seed, affects, is_batch_size
from fscil_jax.core.registry import REGISTRY, Role
from fscil_jax.data import views
from fscil_jax.data.augment import Augmentation
from fscil_jax.data.held_out import HeldOut
from fscil_jax.data.names import Naming
from fscil_jax.data.novel import NovelData
from fscil_jax.data.plan import Plan, make_plan
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources.opening import Data
from fscil_jax.data.views import View
from fscil_jax.interface import Head, Method
from fscil_jax.interface.optimisers import Training

T = TypeVar("T", bound=Options)

_FEWEST_TO_TRAIN = 256  # Base images.
_OF_TRAINING = (
    *("train.", "calibration.", "view.augment", "view.transforms", "view.crop_from"),
    *("backbone.rate_factor", "backbone.trained_blocks", "backbone.lora_"),
)
_SUITED_TO_DATA = "epochs", "batch_size", "warmup_steps", "learning_rate"  # They may be "auto".
_SUITED_TO_WEIGHTS = "fit", "interpolation", "normalisation"


class BackboneSettings(Options):
    """`weights` is a hub name, a folder or a file, and brings its own architecture."""

    name: str = "resnet20"
    """Set by the recipe key. As a flag it only labels your own `weights`."""
    weights: str | None = None
    """Pretrained weights: a hub name, a folder or a file."""
    revision: str | None = None
    """Their branch, tag or commit on the hub. A run records the commit."""
    frozen: bool = False
    """Extract each image's features once, and train only the head."""
    trained_blocks: pydantic.PositiveInt | None = None
    """Train only so many of the last layers. The others stay in inference mode."""
    rate_factor: pydantic.PositiveFloat = 1.0
    """The backbone's share of the learning rate. Pretrained presets set 0.1. It does not apply to
    triplets, to the episodes of `cec`, or to the sessions of `softnet` and `warp`."""
    lora_rank: pydantic.PositiveInt | None = None
    """Train a transformer by LoRA: its weights are held, and factors of this rank are added to them
    when a stage ends. As a flag it unfreezes a pretrained backbone, and brings a schedule."""
    lora_layers: Annotated[views.Names, pydantic.Field(min_length=1)] = ("query", "value")
    """The linear layers that get such factors. A block has `query`, `key`, `value`, `output`,
    `expand` and `contract`."""

    @pydantic.model_validator(mode="after")
    def _frozen_or_not(self) -> "BackboneSettings":
        for field in ("trained_blocks", "lora_rank"):
            if self.frozen and getattr(self, field):
                raise ValueError(f"{field} needs frozen=False, and train.epochs above 0")
        return self


class Wandb(Options):
    """Weights & Biases. Nothing is logged there without a `project`."""

    project: Incidental[str | None] = None
    """The Weights & Biases project to log to."""
    entity: Incidental[str | None] = None
    """Its team or user."""


class Common(Options):
    """The fields that every config has. Each method and head adds a section."""

    name: Incidental[str | None] = None
    """The folder under `runs/` when there is no `--workdir`. By default the config's name."""
    method: str = "comp"
    """What trains the backbone. Choose it with the recipe key."""
    head: str | None = None
    """What enrols classes and scores images. By default the method's own."""
    seed: Seed = 0
    """Seeds the initialisation, the order of the images and the augmentation."""
    init_from: Annotated[str, pydantic.Field(min_length=1)] | None = None
    """A run or a `zoo:` name whose base session is used instead of training one. It must have the
    same method or a related one, and the same backbone, view, base classes and split."""
    # `read_config` sets these.
    flags: Incidental[tuple[str, ...]] = pydantic.Field(default=(), exclude=True)
    data: Data = Data()
    novel_data: NovelData = NovelData()
    protocol: Protocol = Protocol()
    view: View = View()
    backbone: BackboneSettings = BackboneSettings()
    train: Training = Training()
    calibration: HeldOut = HeldOut()
    names: Naming = Naming()
    wandb: Wandb = Wandb()


class Settings(Common):
    """A config with its parts. `open_training` names the `train` fields that are "auto"."""

    open_training: frozenset[str] = pydantic.Field(frozenset(), exclude=True)
    chosen_method: Method = pydantic.Field(exclude=True)
    chosen_head: Head = pydantic.Field(exclude=True)
    chosen_transforms: tuple[Augmentation, ...] = pydantic.Field((), exclude=True)

    @classmethod
    def of(cls, config: ConfigDict | Mapping[str, Any], *, needs_data: bool = True) -> "Settings":
        """Unless it `needs_data`, its data source may be a plug-in that is absent."""
        if not isinstance(fields := _plain(config), dict):
            raise UserError(
                f"A config is a ConfigDict, a dict or the name of one, not {type(config).__name__}."
            )
        given = {name: fields.pop(name) for name in list(fields) if name not in Common.model_fields}
        training = fields["train"] if isinstance(fields.get("train"), dict) else {}
        open_training = {name for name in _SUITED_TO_DATA if training.get(name) == "auto"}
        for name in open_training:
            del training[name]
        common = _validated(Common, fields)

        def part(role: Role, name: str) -> Any:
            return _validated(REGISTRY.get(role, name), given.get(name, {}), name)

        method = part("method", common.method)
        head = common.head or method.default_head
        parts = {"chosen_method": method, "chosen_head": part("head", head)}
        parts["chosen_transforms"] = [part("augmentation", name) for name in common.view.transforms]
        if needs_data or common.data.name in REGISTRY.parts("data source"):
            parts["data"] = common.data.model_copy(
                update={"configured": part("data source", common.data.name)}
            )
        else:
            given.pop(common.data.name, None)
        sections = REGISTRY.sections()
        for name, section in given.items():
            if name not in sections:
                raise unknown("config field", name, field_names())
            _validated(sections[name], section, name)
        if common.backbone.frozen and not (common.backbone.weights or common.init_from):
            raise UserError(
                f"backbone.frozen would leave {common.backbone.name} random. Choose a pretrained "
                "backbone, or set backbone.frozen=False."
            )
        if common.protocol.base_classes == 0:
            _check_without_base(common)
        if not parts["chosen_head"].stands_alone and head != common.method:
            free = ", ".join(
                name for name, kind in REGISTRY.parts("head").items() if kind.stands_alone
            )
            raise UserError(
                f"The head {head!r} needs what method={head} trains. "
                f"These heads go with any method: {free}."
            )
        return cls.model_validate(
            dict(common) | {"head": head, "open_training": open_training} | parts
        )

    def plan(self, reused: LastUsed | None = None) -> Plan:
        """Each session's images."""
        return make_plan(self.data, self.protocol, self.shot_seed, reused, self.novel_data)

    def with_fields(self, fields: Mapping[str, Any]) -> "Settings":
        """With these values, under names such as `train.epochs`."""
        if not fields:
            return self
        config = unflatten_dict(self.fields | dict(fields), sep=".")
        changed = Settings.of(config | {"flags": self.flags})
        # Images that came from Python are in no field.
        data = changed.data.model_copy(update={"configured": self.data.configured})
        return changed.model_copy(update={"data": data})

    @property
    def open_fields(self) -> list[str]:
        """Those that the data or the pretrained weights have yet to settle."""
        view = [name for name in _SUITED_TO_WEIGHTS if getattr(self.view, name) == "auto"]
        if "fit" in view and self.view.resize is None:
            view.append("resize")
        names = [f"view.{name}" for name in view] + [f"train.{name}" for name in self.open_training]
        if self.backbone.weights and self.backbone.revision is None:
            names.append("backbone.revision")
        return sorted(names)

    def following(self, other: "Settings") -> "Settings":
        """With the other's values in those fields."""
        names = self.open_fields
        if other.view.bits and not self.view.bits:  # The other run's images settled it.
            names.append("view.bits")
        return self.with_fields({name: other.fields[name] for name in names})

    def suited_to(self, images: int, devices: int) -> "Settings":
        """With its schedule scaled to so many base images, wherever that is "auto"."""
        if not self.open_training:
            return self
        train = self.train.suited_to(images=images, devices=devices, left_open=self.open_training)
        if self.skips_training(images):
            say(
                f"Training on {images} base images can do more harm than good, so the backbone "
                "stays as it is. A pretrained one does better. To train, set train.epochs=auto."
            )
            train = train.model_copy(update={"epochs": 0})
        return self.model_copy(update={"train": train, "open_training": frozenset()})

    def skips_training(self, images: int) -> bool:
        """Whether so few base images are left untrained on, as no flag or method asks for it."""
        asked = (name for name in self.flags if name.startswith((*_OF_TRAINING, f"{self.method}.")))
        optional = "epochs" in self.open_training and not self.chosen_method.needs_training
        return (
            optional and images < _FEWEST_TO_TRAIN and Affects.BASE not in map(self.affects, asked)
        )

    def settled(
        self, view: Mapping[str, Any] | None = None, revision: str | None = None
    ) -> "Settings":
        """With nothing left open: as the weights' makers have it, or else as is usual."""
        normalisation = "cifar" if self.data.name == "cifar100" else "imagenet"
        usual = dict(View()) | {"size": self.view.size, "normalisation": normalisation}
        backbone = self.backbone.model_copy(update={"revision": self.backbone.revision or revision})
        filled = self.view.following(usual | dict(view or {}))
        return self.model_copy(update={"view": filled, "backbone": backbone})

    @property
    def trains(self) -> bool:
        """Whether the config or the method asks for training, in any session."""
        method = self.chosen_method
        return bool(self.train.epochs) or method.needs_training or method.lifelong

    @property
    def shot_seed(self) -> int:
        return self.seed if self.protocol.seed is None else self.protocol.seed

    @property
    def mirrors(self) -> bool:
        """Flips in training are the only sign that a mirror image is of the same class."""
        flips = self.view.flips and not self.backbone.frozen
        return flips and self.chosen_head.mirrors

    @property
    def blends(self) -> bool:
        """Only a trained backbone's last block favours the base classes. Any layer that a method
        puts above the backbone needs the map that it trained on."""
        method = self.chosen_method
        bare = not method.has_own_embed or method.maps_side_by_side > 1
        return bare and not self.backbone.frozen and self.chosen_head.blends_last_stage

    def batch_sizes(self, *, base_session: bool = True) -> dict[str, int]:
        """By field, those that the devices must divide."""
        kind = type(self.chosen_method)
        own = {f"{self.method}.{k}": v for k, v in self.chosen_method if is_batch_size(kind, k)}
        trains = base_session and self.train.epochs
        return ({"train.batch_size": self.train.batch_size} if trains else {}) | own

    @property
    def batch_divisor(self) -> int:
        """The most devices that divide every batch."""
        return math.gcd(*self.batch_sizes().values()) or 128

    def to_json(self) -> dict[str, Any]:
        sections = {name: part.model_dump(mode="json") for name, part in self.sections.items()}
        config = self.model_dump(mode="json") | sections
        return config | {"train": config["train"] | dict.fromkeys(self.open_training, "auto")}

    @property
    def fields(self) -> dict[str, Any]:
        """Every value, under a name such as `train.epochs`."""
        return flatten_dict(self.to_json(), sep=".")

    @property
    def sections(self) -> dict[str, Options]:
        """Those of the parts in use."""
        others: dict[str, Any] = dict(
            zip(self.view.transforms, self.chosen_transforms, strict=True)
        )
        others[self.data.name] = self.data.configured
        own = {self.method: self.chosen_method, str(self.head): self.chosen_head}
        return {
            name: part for name, part in others.items() if part and type(part).model_fields
        } | own

    def differences(self, other: "Settings") -> dict[str, tuple[Any, Any]]:
        """The fields that would change a result, with this value and the other's."""
        ours, theirs = self.fields, other.fields
        return {
            name: _unlike(name, ours[name], theirs[name])
            for name in sorted(ours.keys() & theirs.keys())
            if ours[name] != theirs[name] and self.affects(name) is not Affects.NOTHING
        }

    def affects(self, name: str) -> Affects:
        """Of a field such as `train.epochs`."""
        section, _, field = name.partition(".")
        if not field:
            return affects(Common, name)
        kind = type(self.sections.get(section) or getattr(self, section))
        return affects(kind, field.partition(".")[0])


def field_names() -> list[str]:
    return list(flatten_dict(default_fields(), sep="."))


def default_fields() -> dict[str, Any]:
    return Common().model_dump() | {
        name: kind().model_dump() for name, kind in REGISTRY.sections().items()
    }


def _unlike(field: str, ours: Any, theirs: Any) -> tuple[Any, Any]:
    """Of a file's contents, only the first entry that each has and the other lacks."""
    if field not in ("names.readable", "names.descriptions"):
        return ours, theirs
    own, other = set(map(tuple, ours)), set(map(tuple, theirs))
    return dict(sorted(own - other)[:1]), dict(sorted(other - own)[:1])


def _check_without_base(common: Common) -> None:
    if not common.backbone.frozen:
        raise UserError(
            "With protocol.base_classes=0 there is no base session to train the backbone on. "
            "Choose a pretrained one, such as backbone=dinov2_small, and leave it frozen."
        )
    if common.novel_data.given:
        raise UserError(
            "With protocol.base_classes=0 nothing would come from data. Name the novel classes' "
            "images there, and not in novel_data."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, ConfigDict | Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _validated(kind: type[T], fields: Any, *section: str) -> T:
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, (*section, *problem["loc"][: 2 - len(section)])))
        if problem["type"] == "extra_forbidden":
            raise unknown("config field", name, field_names()) from None
        if problem["loc"] and isinstance(cause := problem.get("ctx", {}).get("error"), UserError):
            raise cause from None
        if not problem["loc"]:  # Its fields do not go together.
            raise UserError(f"In {name}, {problem['ctx']['error']}.") from None
        raise UserError(f"{name} cannot be {problem['input']!r}. {problem['msg']}.") from None
