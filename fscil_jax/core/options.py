"""Frozen, validated groups of settings. Each is declared beside the code that uses it."""

from enum import Enum
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

T = TypeVar("T")

Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Proportion = Annotated[float, Field(ge=0, le=1)]


class Affects(Enum):
    """The first thing that must be done again when a field changes."""

    BASE = "the base session's training"
    HEAD = "enrolling the base classes"
    SESSIONS = "the incremental sessions"
    NOTHING = "no result"


_DIVIDED = "divided among the devices"

STORED_ONLY = "set only by the migration of a stored run, and left out of the manual"

BaseField = Annotated[T, Affects.BASE]
"""A field that affects the base session's training, as one without an annotation does."""
HeadField = Annotated[T, Affects.HEAD]
"""A field that affects enrolling the base classes, but no training."""
SessionField = Annotated[T, Affects.SESSIONS]
"""A field that affects the incremental sessions alone."""
Incidental = Annotated[T, Affects.NOTHING]
"""A field that affects no result, so a run resumes under another value."""
StoredOnly = Annotated[T, STORED_ONLY]
BatchSize = Annotated[PositiveInt, _DIVIDED]
"""A positive whole number that is checked against the number of devices before training."""


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def affects(kind: type[Options], field: str) -> Affects:
    """As the field is annotated. Without an annotation, everything is done again."""
    return next((mark for mark in marks(kind, field) if isinstance(mark, Affects)), Affects.BASE)


def is_batch_size(kind: type[Options], field: str) -> bool:
    return _DIVIDED in marks(kind, field)


def marks(kind: type[Options], field: str) -> list[Any]:
    """A field's annotations. A subclass that only changes the default keeps its parents'."""
    parents = (parent for parent in kind.__mro__ if issubclass(parent, Options))
    found = (parent.model_fields[field] for parent in parents if field in parent.model_fields)
    return [mark for info in found for mark in info.metadata]
