"""A config, read and checked once, as frozen objects."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pydantic
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from fscil_jax import paths
from fscil_jax.data.augment import Augmentation
from fscil_jax.data.held_out import HeldOut
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources.opening import Data
from fscil_jax.data.views import View
from fscil_jax.errors import UserError, unknown
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods import Head, Method
from fscil_jax.options import Affects, Incidental, Options, Seed, affects, is_batch_size
from fscil_jax.registry import REGISTRY, Role
from fscil_jax.storage.migrations import FORMER_HEADS, former_defaults, former_recipe

T = TypeVar("T", bound=Options)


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
    """The backbone's share of the learning rate. Pretrained presets set 0.1."""

    @pydantic.model_validator(mode="after")
    def _frozen_or_not(self) -> "BackboneSettings":
        if self.frozen and self.trained_blocks:
            raise ValueError("trained_blocks needs frozen=False, and train.epochs above 0")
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
    init_from: str | None = None
    """A run or a `zoo:` name whose base session is used instead of training one. It must have the
    same method or a related one, and the same backbone, view, base classes and split."""
    revised: Incidental[tuple[str, ...]] = ()
    """Set by a config whose recipe has changed: the fields in which older runs keep their former
    values. A flag takes its field off this list."""
    data: Data = Data()
    protocol: Protocol = Protocol()
    view: View = View()
    backbone: BackboneSettings = BackboneSettings()
    train: Training = Training()
    calibration: HeldOut = HeldOut()
    wandb: Wandb = Wandb()


class Settings(Common):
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
        if not parts["chosen_head"].stands_alone and head != common.method:
            free = ", ".join(
                name for name, kind in REGISTRY.parts("head").items() if kind.stands_alone
            )
            raise UserError(
                f"The head {head!r} needs what method={head} trains. "
                f"These heads go with any method: {free}."
            )
        return cls.model_validate(dict(common) | {"head": head} | parts)

    def following(self, recorded: Mapping[str, Any]) -> "Settings":
        """With whatever it leaves open filled in from a run's `recorded` config."""
        view, data = (
            _validated(View, recorded["view"], "view"),
            _validated(Data, recorded["data"], "data"),
        )
        backbone = _validated(BackboneSettings, recorded["backbone"], "backbone")
        filled: dict[str, Any] = {
            "view": _as_formerly(self.view.following(dict(view)), "view", recorded)
        }
        open_fields = (
            name for name in ("official_split", "class_depth") if getattr(self.data, name) == "auto"
        )
        filled["data"] = self.data.model_copy(
            update={name: getattr(data, name) for name in open_fields}
        )
        if paths.same(self.init_from, recorded.get("init_from")):
            filled["init_from"] = recorded["init_from"]
        if self.backbone.revision is None and self.backbone.weights == backbone.weights:
            filled["backbone"] = self.backbone.model_copy(update={"revision": backbone.revision})
        return self.model_copy(update=filled)

    def with_recipe_of(self, recorded: Mapping[str, Any], *, head: bool = True) -> "Settings":
        """If its recipe has changed since that run, as the recipe was. Without `head`, only in
        how the base session trains."""
        if not self.revised:
            return self
        config = self.to_json()
        former = {
            name: value
            for name, value in former_recipe(config, recorded).items()
            if head or self.affects(name) is Affects.BASE
        }
        if not former:
            return self
        fields = flatten_dict(config, sep=".") | former | {"revised": ()}
        return Settings.of(unflatten_dict(fields, sep="."))

    def resuming(self, recorded: Mapping[str, Any]) -> "Settings":
        """For the run's own folder: its method also keeps the defaults that it began with."""
        begun = self.with_recipe_of(recorded)
        parts = {"chosen_method": self.method, "chosen_head": str(self.head)}
        kept: dict[str, Any] = {
            field: _as_formerly(getattr(begun, field), name, recorded)
            for field, name in parts.items()
        }
        former = FORMER_HEADS.get(self.method)
        if former and recorded["head"] == former and self.head == self.chosen_method.default_head:
            head = _validated(REGISTRY.get("head", former), recorded[former], former)
            kept |= {"head": former, "chosen_head": head}
        return begun.following(recorded).model_copy(update=kept)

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

    def to_json(self) -> dict[str, Any]:
        sections = {name: part.model_dump(mode="json") for name, part in self._sections.items()}
        return self.model_dump(mode="json") | sections

    @property
    def _sections(self) -> dict[str, Options]:
        """Those of the parts in use."""
        others: dict[str, Any] = dict(
            zip(self.view.transforms, self.chosen_transforms, strict=True)
        )
        others[self.data.name] = self.data.configured
        own = {self.method: self.chosen_method, str(self.head): self.chosen_head}
        return {
            name: part for name, part in others.items() if part and type(part).model_fields
        } | own

    def without_effect(self, fields: Iterable[str]) -> list[str]:
        """A sentence for each of these fields that nothing in this run reads."""
        caveats, idle = [], REGISTRY.sections().keys() - self._sections.keys()
        for field in fields:
            section = field.partition(".")[0]
            if section in idle and section in REGISTRY.parts("augmentation"):
                caveats.append(f"{field} has no effect unless view.transforms names {section}.")
            elif section in idle and section in REGISTRY.parts("data source"):
                caveats.append(f"{field} has no effect under data.name={self.data.name}.")
            elif section in idle or self._is_for_training_by_the_head(field):
                caveats.append(f"{field} has no effect under method={self.method}.")
            elif field.startswith("train.milestone") and self.train.schedule == "cosine":
                caveats.append(f"{field} has no effect under train.schedule=cosine.")
            elif field == "view.transforms" and self.view.transforms and self.backbone.frozen:
                caveats.append(
                    f"{field} has no effect on the cached features of a frozen backbone."
                )
        return caveats

    def _is_for_training_by_the_head(self, name: str) -> bool:
        """A head that is also a method shares its section with a training that may not be used."""
        (section, _, field), kind = name.partition("."), type(self.chosen_head)
        if section != self.head or section == self.method or not issubclass(kind, Method):
            return False
        as_head: Any = next(each for each in kind.__mro__ if {"enrol", "scores"} & set(vars(each)))
        return field not in as_head.model_fields and affects(kind, field) is Affects.BASE

    def differences(self, other: "Settings") -> dict[str, tuple[Any, Any]]:
        """The fields that would change a result, with this value and the other's."""
        ours, theirs = (flatten_dict(s.to_json(), sep=".") for s in (self, other))
        return {
            name: (ours[name], theirs[name])
            for name in sorted(ours.keys() & theirs.keys())
            if ours[name] != theirs[name] and self.affects(name) is not Affects.NOTHING
        }

    def affects(self, name: str) -> Affects:
        """Of a field such as `train.epochs`."""
        section, _, field = name.partition(".")
        if not field:
            return affects(Common, name)
        kind = type(self._sections.get(section) or getattr(self, section))
        return affects(kind, field.partition(".")[0])


def field_names() -> list[str]:
    return list(flatten_dict(default_fields(), sep="."))


def default_fields() -> dict[str, Any]:
    return Common().model_dump() | {
        name: kind().model_dump() for name, kind in REGISTRY.sections().items()
    }


def _as_formerly(part: T, section: str, recorded: Mapping[str, Any]) -> T:
    """Where it has today's default and the run had the former one, with the run's."""
    former = {
        name: value
        for name, value in former_defaults(section, recorded.get(section, {})).items()
        if recorded.get(section, {}).get(name) == value
        and getattr(part, name) == type(part).model_fields[name].default
    }
    return part.model_copy(update=former) if former else part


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
        if not problem["loc"]:  # Its fields do not go together.
            raise UserError(f"In {name}, {problem['ctx']['error']}.") from None
        raise UserError(f"{name} cannot be {problem['input']!r}. {problem['msg']}.") from None
