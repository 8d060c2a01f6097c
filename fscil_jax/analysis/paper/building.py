"""From runs to the rows of a paper's table."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from fscil_jax.analysis.paper.comparing import (
    data_notes,
    split_keys,
    training_differences,
    training_notes,
)
from fscil_jax.analysis.paper.grouping import Estimate, Group, estimate, finished_runs, grouped
from fscil_jax.analysis.paper.layouts import PaperTable, Row
from fscil_jax.analysis.run import Run
from fscil_jax.analysis.studies import accuracy
from fscil_jax.core.console import warn
from fscil_jax.core.errors import look_up

_SUMMARY = {"Average": "average_accuracy", "Drop": "performance_drop", "Harmonic": "harmonic_mean"}


def table(
    *runs: str | os.PathLike[str],
    published: bool | Sequence[str] = False,
    baseline: str | None = None,
) -> PaperTable:
    """A row for each experiment among these runs and sweeps, averaged over its seeds and draws.

    Args:
        runs: run folders, or folders of them such as a sweep's.
        published: whether to add the papers' rows for this benchmark, or the names of some.
        baseline: a row's name. Each row then has its last accuracy's paired difference from it.
    """
    groups = grouped(found := finished_runs(runs))
    sessions = max(len(run.sessions) for run in found)
    measures: list[Callable[[Run], float | None]] = [partial(_accuracy, s) for s in range(sessions)]
    measures += [partial(_summary, key) for key in _SUMMARY.values()]
    columns, notes = [*map(str, range(sessions)), *_SUMMARY], [_meaning(groups)]
    cells = [[estimate(group.values(measure)) for measure in measures] for group in groups]
    trained = {group.name: group.manifest for group in groups}
    warnings = _unlike(groups) + training_notes(trained) + data_notes([r.manifest for r in found])
    if baseline is not None:
        other = look_up("row", baseline, {group.name: group for group in groups})
        columns.append("Gain")
        notes.append(f"Gain is the last session's, over {other.name} with the same seed and shots.")
        for group, row in zip(groups, cells, strict=True):
            row.append(None if group is other else _gain(group, other))
            if group is not other and group.runs.keys() != other.runs.keys():
                pairs = len(group.runs.keys() & other.runs.keys())
                warnings.append(
                    f"{pairs} of the {len(group.runs)} runs of {group.name} have a pair."
                )
    rows = [Row(g.name, len(g.runs), row) for g, row in zip(groups, cells, strict=True)]
    if published:
        curves = accuracy.published(found[0])
        names = {name.removeprefix("published: ").lower(): name for name in curves.columns[1:]}
        wanted = (
            names if published is True else [published] if isinstance(published, str) else published
        )
        chosen = (look_up("published method", name.lower(), names) for name in wanted)
        rows += [_published_row(name, curves[name], sessions, len(columns)) for name in chosen]
        notes.append(curves.note)
    for warning in warnings:
        warn(warning)
    unlike = training_differences(trained)
    training = {
        row: ", ".join(f"{name}={by_row[row]}" for name, by_row in unlike.items() if row in by_row)
        for row in trained
        if unlike
    }
    return PaperTable(
        columns=columns, rows=rows, note=" ".join(notes + warnings), training=training
    )


def _accuracy(session: int, run: Run) -> float | None:
    return run.sessions[session]["accuracy"] if session < len(run.sessions) else None


def _summary(key: str, run: Run) -> float | None:
    return run.summary[key]


def _gain(group: Group, baseline: Group) -> Estimate | None:
    ours, theirs = (each.values(partial(_summary, "last_accuracy")) for each in (group, baseline))
    return estimate({repeat: ours[repeat] - theirs[repeat] for repeat in ours if repeat in theirs})


def _published_row(name: str, curve: list[float], sessions: int, columns: int) -> Row:
    values = [*curve, *[None] * (sessions - len(curve)), fmean(curve), curve[0] - curve[-1]]
    cells = [None if value is None else (value, None) for value in values]
    return Row(name.removeprefix("published: "), None, cells + [None] * (columns - len(cells)))


def _meaning(groups: Sequence[Group]) -> str:
    tested_on = {run.summary["tested_on"] for group in groups for run in group.runs.values()}
    note = (
        f"Accuracy (%) on {' or '.join(sorted(tested_on))} images, by session. Drop is the first "
        "less the last, and Harmonic the last session's harmonic mean of base and novel accuracy."
    )
    if any(len(group.runs) > 1 for group in groups):
        note += (
            " Intervals are Student's at 95 %, over seeds, or over draws where a row has one seed."
        )
    return note


def _unlike(groups: Sequence[Group]) -> list[str]:
    def differ(describe: Callable[[Run], object]) -> bool:
        return len({frozenset(str(describe(r)) for r in g.runs.values()) for g in groups}) > 1

    def backbone(run: Run) -> object:
        config = run.manifest.config
        return config["backbone"]["name"], config["backbone"]["weights"], config["view"]["size"]

    def shots(run: Run) -> object:
        return run.summary["shots"], [session.shots for session in run.manifest.sessions]

    def split(run: Run) -> object:
        classes = [session.class_names for session in run.manifest.sessions]
        return base_images[run], classes, run.sessions[-1]["test_images"]

    runs = [run for group in groups for run in group.runs.values()]
    base_images = dict(zip(runs, split_keys([r.manifest for r in runs], base=True), strict=True))
    found = {"splits of the data": split, "shots": shots, "backbones": backbone}
    notes = [f"The rows have different {what}." for what, ask in found.items() if differ(ask)]
    if not notes and len({frozenset(split for _, split in g.runs) for g in groups}) > 1:
        notes.append("The rows' images have the same names, but other contents.")
    return notes
