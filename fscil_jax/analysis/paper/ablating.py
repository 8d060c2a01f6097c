"""An ablation's columns: a tick where a field is on, or else the field's value."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fscil_jax.analysis.paper.grouping import Group
from fscil_jax.core.errors import UserError, unknown
from fscil_jax.core.text import TICK

_OFF: tuple[Any, ...] = (None, False, "none", "", [])  # Zero equals False.


def fields_of(groups: Sequence[Group], named: Sequence[str]) -> list[str]:
    """Those that are named, or else those that set apart the rows of one method."""
    every = {name for group in groups for name in group.first.fields}
    if strangers := [name for name in named if name not in every]:
        in_full = [name for name in every if name.endswith(f".{strangers[0]}")]
        raise unknown("field", strangers[0], in_full or every)
    apart = (name for group in groups for name in group.apart if name in every)
    if not (fields := list(dict.fromkeys(named or apart))):
        raise UserError(
            "No method has two rows here, so there is nothing to tick. Name the ablation's "
            "fields, as in --ablation comp.reuse_weight."
        )
    return fields


def columns(
    groups: Sequence[Group], fields: Sequence[str], names: Mapping[str, str]
) -> dict[str, list[str]]:
    """By heading, each row's cell. Fields that have been given one name share a column."""
    short = {field: field.rpartition(".")[2] for field in fields}
    uses, found = Counter(short.values()), dict[str, list[str]]()
    for field in fields:
        heading = names.get(field) or (short[field] if uses[short[field]] == 1 else field)
        cells = _cells([group.first.fields.get(field) for group in groups])
        if found.setdefault(heading, cells) != cells:
            raise UserError(f"Two fields that differ are both named {heading!r}. Rename {field}.")
    return found


def _cells(values: Sequence[Any]) -> list[str]:
    on = {str(value) for value in values if value not in _OFF}
    if len(on) == 1 and any(value in _OFF for value in values):
        return ["" if value in _OFF else TICK for value in values]
    return ["" if value is None else str(value) for value in values]
