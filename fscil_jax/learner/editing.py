"""Changing the classes that a learner knows, without a session of training."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Bool

from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Tree, tables
from fscil_jax.learner import given, learning, naming, scoring
from fscil_jax.learner.model import Model
from fscil_jax.storage.schemas import SessionRecord

Sessions = tuple[SessionRecord, ...]
Kept = Bool[np.ndarray, " C"]


def keeping(model: Model, params: Tree, sessions: Sessions, kept: Kept) -> tuple[Tree, Sessions]:
    if not kept[: len(sessions[0].class_names)].any():
        raise UserError("At least one base class must stay.")
    branches = {
        "head": model.head.keep_classes(params["head"], kept) | _shared(model, params, sessions),
        "method": model.method.keep_rows(params["method"], kept),
    }
    if scoring.class_count(model, params | branches) != kept.sum():
        raise UserError(
            f"{type(model.head).__name__} does not hold one row a class. Define its keep_classes."
        )
    stays = iter(kept.tolist())
    records = ([own for own in _by_class(session) if next(stays)] for session in sessions)
    return params | branches, tuple(map(_joined, records))


def with_more_shots(
    model: Model, params: Tree, sessions: Sessions, label: int, shots: Examples
) -> tuple[Tree, Sessions]:
    """The shots are enrolled as a class in the old one's absence, and the two are then merged."""
    records = [_by_class(session) for session in sessions]
    own = [record for some in records for record in some][label]
    (name,), (count,) = own.class_names, own.sizes
    if not count and naming.why_unused(model.settings, model.architecture):
        raise UserError(
            f"An earlier release made this run, and did not record how many images {name!r} had. "
            "Start a new run from it with init_from, and add the shots to that."
        )
    if label == 0 and len(records[0]) == 1:
        raise UserError(f"{name!r} is the only base class, so it cannot take more shots.")
    old, classes = params["head"], sum(map(len, records))
    others, without = keeping(model, params, sessions, np.arange(classes) != label)
    as_last = replace(shots, labels=np.full_like(shots.labels, classes - 1))
    new = _with_class(model, others, without, name, as_last)["head"]
    names = set(tables.by_class(old, classes)) & set(tables.by_class(new, classes))
    names -= _shared(model, params, sessions).keys()
    pair = old | {table: np.stack([old[table][label], new[table][-1]]) for table in names}
    head: Any = dict(old)
    for table, row in model.head.merged(pair, np.array([count, len(shots)])).items():
        head[table] = np.concatenate([old[table][:label], row[None], old[table][label + 1 :]])
    unlisted = label < len(records[0]) and any(sessions[0].sizes) and not sessions[0].shots
    ids = () if unlisted else (*own.shots, *shots.ids)  # A base session names none of its images.
    more = SessionRecord(class_names=(name,), shots=ids, counts=(count + len(shots),))
    return params | {"head": head}, tuple(
        _joined([more if record is own else record for record in some]) for some in records
    )


def _with_class(model: Model, params: Tree, sessions: Sessions, name: str, shots: Examples) -> Tree:
    names = [*(session.class_names for session in sessions), (name,)]
    with model.extractor.temporary():
        return learning.enrol(model, params, learning.make_session(model, names, shots))


def _shared(model: Model, params: Tree, sessions: Sessions) -> Tree:
    """The head's arrays that are as long as its class tables by chance.

    If there is any doubt, a class of noise is enrolled to see which arrays grow.
    """
    head, named = params["head"], model.head.class_tables
    classes = sum(len(session.class_names) for session in sessions)
    doubtful = [name for name in tables.by_class(head, classes) if name not in named]
    if len(doubtful) > (0 if named else 1):
        size = model.settings.view.size
        noise = np.random.default_rng(0).integers(256, size=(5, size, size, 3), dtype=np.uint8)
        with suppress(Exception):  # It is full, or can enrol only what has been trained.
            more = _with_class(model, params, sessions, "", given.labelled([[*noise]], [classes]))
            if scoring.class_count(model, more) > classes:
                return {name: head[name] for name in doubtful if len(more["head"][name]) == classes}
    return {}


def _by_class(session: SessionRecord) -> list[SessionRecord]:
    shots = iter(session.shots)
    return [
        SessionRecord(class_names=(name,), shots=tuple(islice(shots, size)), counts=(size,))
        for name, size in zip(session.class_names, session.sizes, strict=True)
    ]


def _joined(records: list[SessionRecord]) -> SessionRecord:
    fields = SessionRecord.model_fields
    return SessionRecord.model_validate(
        {name: [item for record in records for item in getattr(record, name)] for name in fields}
    )
