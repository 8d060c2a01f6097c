"""A config, read and checked once, as frozen objects."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pydantic
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources.opening import Data
from fscil_jax.data.views import View
from fscil_jax.errors import UserError, look_up, unknown
from fscil_jax.interface.optimisers import Training
from fscil_jax.methods import REGISTRY, Head, Method
from fscil_jax.options import Affects, Incidental, Options, Seed, affects, is_batch_size

T = TypeVar("T", bound=Options)


class BackboneSettings(Options):
    """`weights` is a hub name, a folder or a file, and brings its own architecture."""

    name: str = "resnet20"
    weights: str | None = None
    revision: str | None = None
    frozen: bool = False
    rate_factor: pydantic.PositiveFloat = 1.0


class Common(Options):
    """The fields that every config has. Each method and head adds a section."""

    name: Incidental[str | None] = None
    method: str = "comp"
    head: str | None = None
    seed: Seed = 0
    init_from: str | None = None
    data: Data = Data()
    protocol: Protocol = Protocol()
    view: View = View()
    backbone: BackboneSettings = BackboneSettings()
    train: Training = Training()


class Settings(Common):
    chosen_method: Method = pydantic.Field(exclude=True)
    chosen_head: Head = pydantic.Field(exclude=True)

    @classmethod
    def of(cls, config: ConfigDict | Mapping[str, Any]) -> "Settings":
        fields = _plain(config)
        sections = {
            name: _validated(kind, fields.pop(name, {}), name) for name, kind in REGISTRY.items()
        }
        common = _validated(Common, fields)
        methods = {name: part for name, part in sections.items() if isinstance(part, Method)}
        heads = {name: part for name, part in sections.items() if isinstance(part, Head)}
        method = look_up("method", common.method, methods)
        head = common.head or method.default_head
        if common.backbone.frozen and not (common.backbone.weights or common.init_from):
            raise UserError(
                f"backbone.frozen would leave {common.backbone.name} random. Choose a pretrained "
                "backbone, or set backbone.frozen=False."
            )
        if not look_up("head", head, heads).stands_alone and head != common.method:
            free = ", ".join(name for name, part in heads.items() if part.stands_alone)
            raise UserError(
                f"The head {head!r} needs what method={head} trains. "
                f"These heads go with any method: {free}."
            )
        chosen = {"chosen_method": method, "chosen_head": heads[head]}
        return cls.model_validate(dict(common) | {"head": head} | chosen)

    def following(self, recorded: Mapping[str, Any]) -> "Settings":
        """With whatever it leaves open filled in from a run's `recorded` config."""
        view, data = View.model_validate(recorded["view"]), Data.model_validate(recorded["data"])
        backbone = BackboneSettings.model_validate(recorded["backbone"])
        filled: dict[str, Any] = {"view": self.view.following(dict(view))}
        if self.data.official_split == "auto":
            filled["data"] = self.data.model_copy(update={"official_split": data.official_split})
        if self.backbone.revision is None and self.backbone.weights == backbone.weights:
            filled["backbone"] = self.backbone.model_copy(update={"revision": backbone.revision})
        return self.model_copy(update=filled)

    def settled(
        self, view: Mapping[str, Any] | None = None, revision: str | None = None
    ) -> "Settings":
        """With nothing left open: as the weights' makers have it, or else as is usual."""
        normalisation = "cifar" if self.data.name == "cifar100" else "imagenet"
        usual = dict(View()) | {"size": self.view.size, "normalisation": normalisation}
        backbone = self.backbone.model_copy(update={"revision": revision})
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

    def batch_sizes(self, *, base_session: bool = True) -> dict[str, int]:
        """By field, those that the devices must divide."""
        kind = type(self.chosen_method)
        own = {f"{self.method}.{k}": v for k, v in self.chosen_method if is_batch_size(kind, k)}
        trains = base_session and self.train.epochs
        return ({"train.batch_size": self.train.batch_size} if trains else {}) | own

    def to_json(self) -> dict[str, Any]:
        parts = {self.method: self.chosen_method, str(self.head): self.chosen_head}
        return self.model_dump(mode="json") | {
            k: v.model_dump(mode="json") for k, v in parts.items()
        }

    def without_effect(self, fields: Iterable[str]) -> list[str]:
        """A sentence for each of these fields that belongs to another method or head."""
        idle = REGISTRY.keys() - {self.method, self.head}
        return [
            f"{field} has no effect under method={self.method}."
            for field in fields
            if field.partition(".")[0] in idle
        ]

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
        kind = REGISTRY.get(section) or type(getattr(self, section))
        return affects(kind, field.partition(".")[0])


def field_names() -> list[str]:
    return list(flatten_dict(default_fields(), sep="."))


def default_fields() -> dict[str, Any]:
    return Common().model_dump() | {name: kind().model_dump() for name, kind in REGISTRY.items()}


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
