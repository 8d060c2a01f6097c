"""Methods, heads, backbones, augmentations and data sources, by name.

A part is a class, and its base classes say which of those roles it has. If it has fields, they
are the section of the config that bears its name.
"""

import inspect
import re
import runpy
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, Literal, TypeVar

from fscil_jax.core.code_identity import code_hash
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError, unknown, users_code
from fscil_jax.core.options import Options
from fscil_jax.core.paths import expanded

T = TypeVar("T", bound=type)
Role = Literal["method", "head", "backbone", "augmentation", "data source"]
Check = Callable[[Any], str | None]  # How a part breaks its role's contract, if it does.

ENTRY_POINTS = "fscil_jax.plugins"
ADVICE = "Pass the file that registers it with --plugin, or in Python, import that file first."
RESERVED = (
    "name",
    "method",
    "head",
    "seed",
    "init_from",
    "data",
    "novel_data",
    "protocol",
    "view",
    "backbone",
    "train",
    "calibration",
    "wandb",
    "names",
    "flags",
)


class Registry:
    def __init__(self) -> None:
        self._contracts: dict[type, tuple[Role, Check]] = {}
        self._parts: dict[Role, dict[str, Any]] = defaultdict(dict)
        self._code: dict[type, str] = {}
        self._discovered = False
        self._registered = 0

    def base_class(self, role: Role, check: Check = lambda part: None) -> Callable[[T], T]:
        """A decorator for the class whose subclasses have this role."""

        def declare(base: T) -> T:
            self._contracts[base] = role, check
            return base

        return declare

    def add_built_in(self, parts: Mapping[str, type]) -> None:
        for name, part in parts.items():
            for role, _ in self._contracts_of(part):
                self._parts[role].setdefault(name, part)

    def register(self, name: str, kind: type) -> None:
        """Make a part available by name, in place of any earlier one of its role or section."""
        if fault := _bad_name(name) or self._breach(kind):
            raise UserError(f"Cannot register {name!r}: {fault}.")
        for role, parts in self._parts.items():
            if _has_section(kind, self._roles(kind)) and _has_section(parts.get(name), [role]):
                del parts[name]
        for role in self._roles(kind):
            self._parts[role][name] = kind
        self._registered += 1
        if code := code_hash(kind):
            self._code[kind] = code

    def load(self, file: str) -> None:
        """Run a Python file that registers parts. It may import the modules beside it."""
        self._discover()  # First, so that the file wins over an installed package.
        path, before = expanded(file), self._registered
        if not path.is_file() or path.suffix != ".py":
            raise UserError(f"A plug-in is a Python file, and {file} is not one.")
        sys.path.append(str(path.parent.resolve()))
        # Not left among the modules, so that input workers are sent its classes, not their names.
        with users_code(path):
            runpy.run_path(str(path), run_name="fscil_plugin")
        if self._registered == before:
            warn(f'{file} registers nothing. It should end with register("name", YourClass).')

    def parts(self, role: Role) -> Mapping[str, Any]:
        self._discover()
        return self._parts[role]

    def get(self, role: Role, name: str) -> Any:
        if name not in self.parts(role):
            raise UserError(f"{unknown(role, name, self.parts(role))} If it is your own: {ADVICE}")
        return self.parts(role)[name]

    def sections(self) -> dict[str, type[Options]]:
        """The parts that have a section of the config."""
        roles: tuple[Role, ...] = "method", "head", "augmentation", "data source"
        return {
            name: part
            for role in roles
            for name, part in self.parts(role).items()
            if _has_section(part, [role])
        }

    def code_hash(self, role: Role, name: str) -> str | None:
        """Of a user's part, as it was when it was registered. None for a built-in one."""
        return self._code.get(self.get(role, name))

    def _contracts_of(self, part: type) -> list[tuple[Role, Check]]:
        return [contract for base, contract in self._contracts.items() if issubclass(part, base)]

    def _roles(self, part: type) -> list[Role]:
        return [role for role, _ in self._contracts_of(part)]

    def _breach(self, part: Any) -> str | None:
        if not inspect.isclass(part):
            return f"{part!r} is not a class. Pass the class itself, without calling it"
        if not self._contracts_of(part):
            return f"{part.__name__} is no Method, Head, Backbone, Augmentation or DataSource"
        if missing := sorted(getattr(part, "__abstractmethods__", ())):
            return f"{part.__name__} does not define {', '.join(missing)}"
        fields = part.model_fields if issubclass(part, Options) else {}
        if required := [name for name, field in fields.items() if field.is_required()]:
            return f"the field {required[0]} of {part.__name__} needs a default"
        return next(filter(None, (check(part) for _, check in self._contracts_of(part))), None)

    def _discover(self) -> None:
        """Installed packages name a module that registers its parts, or one part's class."""
        if self._discovered:
            return
        self._discovered = True
        for entry in metadata.entry_points(group=ENTRY_POINTS):
            try:
                if inspect.isclass(loaded := entry.load()):
                    self.register(entry.name, loaded)
            except Exception as error:  # One broken package must not stop every command.
                warn(f"The installed plug-in {entry.name} ({entry.value}) did not load: {error}")


def wrong_signature(part: type, base: type, *names: str) -> str | None:
    """The first of these methods that could not be called as the base class's is."""
    for name in names:
        _, *arguments = inspect.signature(getattr(base, name)).parameters
        own = [None] * inspect.isfunction(
            inspect.getattr_static(part, name)
        )  # Not a static method.
        try:
            inspect.signature(getattr(part, name)).bind(*own, *arguments)
        except TypeError:
            return f"{part.__name__}.{name} must take (self, {', '.join(arguments)})"
    return None


def _bad_name(name: Any) -> str | None:
    if not isinstance(name, str) or not re.fullmatch(r"[^\s.,:=]+", name):
        return "a name is text without spaces, dots, commas, colons or equals signs"
    return "that name is a field of every config" if name in RESERVED else None


def _has_section(part: Any, roles: list[Role]) -> bool:
    if part is None or not issubclass(part, Options):
        return False
    return bool(part.model_fields) or "method" in roles or "head" in roles


REGISTRY = Registry()
register = REGISTRY.register
