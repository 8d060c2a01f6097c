"""A hash of the user's code behind a part."""

import ast
import hashlib
import inspect
import numbers
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

_LIBRARY = Path(__file__).parents[1].name
# Where a property, a partial function, `jax.jit` and the like keep what they stand for.
_WRAPPED = "fget", "func", "args", "keywords", "__wrapped__", "__name__"
_INSTALLED = {"site-packages", "dist-packages"}


def code_hash(part: type) -> str | None:
    """That of the file that defines it, then after a `+` that of the user's files which it imports.

    A script or a notebook does much else, so there it is that of the part's own definitions.
    """
    if part.__module__.partition(".")[0] == _LIBRARY:
        return None
    module = sys.modules.get(part.__module__)
    if part.__module__ == "__main__" or not getattr(module, "__file__", None):
        return _hash(text.encode() for text in _definitions(part, part.__module__, {}))
    return _of_files(Path(inspect.getfile(part)).absolute(), tuple(part.__module__.split(".")))


def _of_files(file: Path, module: tuple[str, ...]) -> str:
    package = module if file.stem == "__init__" else module[:-1]
    imported = sorted(_imported(file, package, package[:1], {file}), key=Path.read_bytes)
    groups = ([file], imported) if imported else ([file],)
    return "+".join(_hash(map(Path.read_bytes, files)) for files in groups)


def _is_installed(module: tuple[str, ...], file: Path) -> bool:
    return module[0] in sys.stdlib_module_names or bool(_INSTALLED & set(file.parts))


def _hash(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]


def _imported(
    file: Path, package: tuple[str, ...], own: tuple[str, ...], seen: set[Path]
) -> Iterator[Path]:
    """The files that it imports, directly or not. Of installed packages, only its `own` counts."""
    for name in _imported_names(file, package):
        found = None if name[0] == _LIBRARY else _source_of(name, file.parent)
        if found is None or found in seen:
            continue
        if name[:1] == own or not _is_installed(name, found):
            seen.add(found)
            yield found
            yield from _imported(found, name if found.stem == "__init__" else name[:-1], own, seen)


def _source_of(name: tuple[str, ...], beside: Path) -> Path | None:
    """Where Python has found this module or would, without importing it."""
    if loaded := getattr(sys.modules.get(name[0]), "__path__", None):  # As in an editable install.
        stems = [Path(place, *name[1:]) for place in loaded]
    else:
        stems = [Path(place, *name) for place in (*sys.path, str(beside))]
    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return next((file.absolute() for file in files if file.is_file()), None)


def _imported_names(file: Path, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*parent, *filter(None, (node.module or "").split(".")))
            yield from filter(None, [module, *((*module, alias.name) for alias in node.names)])


def _definitions(value: Any, module: str, seen: dict[int, Any]) -> Iterator[str]:
    """The code and the values that it reaches within its module, and the user's files beyond."""
    if isinstance(value, numbers.Number | str | bytes | None):
        yield repr(value)
    elif id(value) not in seen:
        seen[id(value)] = value  # Kept, so that no later object takes its id.
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", module)
        if home != module and (inspect.ismodule(value) or hasattr(value, "__qualname__")):
            yield getattr(value, "__qualname__", home)
            yield _of_users_module(home) or ""
        else:
            for each in _reached(value):
                yield from _definitions(each, module, seen)


def _of_users_module(name: str | None) -> str | None:
    file = str(getattr(sys.modules.get(name or ""), "__file__", ""))
    parts = tuple((name or "").split("."))
    if not file.endswith(".py") or parts[0] == _LIBRARY or _is_installed(parts, Path(file)):
        return None
    return _of_files(Path(file), parts)


def _reached(value: Any) -> list[Any]:
    if isinstance(value, type):
        private = getattr(value, "__private_attributes__", {}).items()  # Pydantic's.
        own = {name: attribute.default for name, attribute in private}
        for name, member in vars(value).items():
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc")):
                own[name] = member
        return [*value.__bases__, own]
    if isinstance(value, FunctionType):
        outer = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is assigned later.
                outer.append(cell.cell_contents)
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *outer, *used]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, dict):
        return [x for item in value.items() for x in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tobytes"):
        return [value.tobytes()]
    if isinstance(value, SimpleNamespace | Namespace) or type(value).__module__ == "__main__":
        return [type(value), getattr(value, "__dict__", None)]
    return [getattr(value, name, None) for name in _WRAPPED]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
