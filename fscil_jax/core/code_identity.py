"""A hash of the user's code behind a part."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_LIBRARY = Path(__file__).parents[1].name
_INSTALLED = {"site-packages", "dist-packages"}


def code_hash(part: type) -> str | None:
    """That of the file that defines it, then after a `+` that of the user's files which it imports.

    A script or a notebook does much else, so there it is that of the part's own definitions.
    """
    if part.__module__.partition(".")[0] == _LIBRARY:
        return None
    module = sys.modules.get(part.__module__)
    if part.__module__ == "__main__" or not getattr(module, "__file__", None):
        return _hash(text.encode() for text in _definitions(part, part.__module__, set()))
    file = Path(inspect.getfile(part)).absolute()
    package = tuple(part.__module__.split(".")[: None if file.name == "__init__.py" else -1])
    imported = sorted(_imported(file, package, package[:1], {file}), key=Path.read_bytes)
    groups = ([file], imported) if imported else ([file],)
    return "+".join(_hash(map(Path.read_bytes, files)) for files in groups)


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
        installed = name[0] in sys.stdlib_module_names or _INSTALLED & set(found.parts)
        if name[:1] == own or not installed:
            seen.add(found)
            yield found
            yield from _imported(found, name if found.stem == "__init__" else name[:-1], own, seen)


def _source_of(name: tuple[str, ...], beside: Path) -> Path | None:
    """Where Python has found this module or would, without importing it."""
    if loaded := getattr(sys.modules.get(name[0]), "__path__", None):  # As in an editable install.
        stems = [Path(place, *name[1:]) for place in loaded]
    else:
        stems = [Path(place, *name) for place in (*sys.path, beside)]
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


def _definitions(value: Any, module: str, seen: set[int]) -> Iterator[str]:
    """The code and constants that it reaches within its module."""
    if isinstance(value, bool | int | float | str | bytes | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, type | FunctionType) and value.__module__ != module:
        yield value.__qualname__
        return
    for each in _reached(value):
        yield from _definitions(each, module, seen)


def _reached(value: Any) -> list[Any]:
    if isinstance(value, type):
        own = [item for item in vars(value).items() if not item[0].startswith(("__", "_abc"))]
        return [*value.__bases__, vars(value).get("__call__"), *(x for item in own for x in item)]
    if isinstance(value, FunctionType):
        outer = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *outer, *used]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, dict):
        return [x for item in value.items() for x in item]
    if isinstance(value, list | tuple):
        return list(value)
    return [getattr(value, "__wrapped__", None)]  # Of `jax.jit` or `staticmethod`.


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
