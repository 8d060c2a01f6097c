"""The field reference, from the fields' defaults and the docstrings below them.

The site's build puts it into docs/fields.md, and `python -m tools.fields` prints it.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise
from typing import Any

from fscil_jax.config.settings import Common
from fscil_jax.core.options import STORED_ONLY, Affects, Options, affects, marks
from fscil_jax.core.registry import REGISTRY


def define_env(env: Any) -> None:
    """Zensical calls this, to learn which functions a page may call."""
    env.macro(field_tables)


def field_tables() -> str:
    common = {name: part for name, part in Common() if name != "flags"}
    sections = {name: type(part) for name, part in common.items() if isinstance(part, Options)}
    shown: dict[tuple[str, str, str], str] = {}
    parts = [_table("", Common, [n for n in common if n not in sections], shown)]
    for name, kind in (sections | REGISTRY.sections()).items():
        if fields := [f for f in kind().model_dump() if STORED_ONLY not in marks(kind, f)]:
            parts.append(f"## `{name}`\n\n{_table(f'{name}.', kind, fields, shown)}")
    return "\n".join(parts)


def _table(prefix: str, kind: type[Options], fields: list[str], shown: dict[Any, str]) -> str:
    """A field that an earlier section has too, with the same default, is only named."""
    rows, inherited = [], dict[str, list[str]]()
    for field in fields:
        owner = next(base for base in kind.__mro__ if field in _docstrings(base))
        default = kind.model_fields[field].default
        default = "" if default in (None, ()) else f"`{default}`"
        if (first := shown.setdefault((owner, field, default), prefix)) != prefix:
            inherited.setdefault(first.rstrip("."), []).append(f"`{field}`")
        else:
            mark = "°" if affects(kind, field) is Affects.NOTHING else ""
            rows.append(f"| `{prefix}{field}`{mark} | {default} | {_docstrings(owner)[field]} |\n")
    table = ["| Field | Default | Meaning |\n|---|---|---|\n" + "".join(rows)] if rows else []
    notes = (f"It has `{other}`'s {', '.join(names)}.\n" for other, names in inherited.items())
    return "\n".join([*table, *notes])


@cache
def _docstrings(kind: type) -> dict[str, str]:
    if not kind.__module__.startswith("fscil_jax"):
        return {}
    definition: Any = ast.parse(inspect.getsource(kind)).body[0]
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


if __name__ == "__main__":
    print(field_tables(), end="")
