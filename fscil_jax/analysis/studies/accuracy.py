"""How accuracy moves from session to session, and where the mistakes go."""

import csv
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from fscil_jax.analysis.paper.comparing import caveats
from fscil_jax.analysis.run import Run
from fscil_jax.analysis.tables import Style, Table
from fscil_jax.core.errors import UserError
from fscil_jax.core.resources import THIRD_PARTY
from fscil_jax.data.sources.benchmarks import BENCHMARKS
from fscil_jax.scores import metrics

_SUMMARY = {
    "first": "first_accuracy",
    "last": "last_accuracy",
    "average": "average_accuracy",
    "harmonic": "harmonic_mean",
    "forgetting": "forgetting",
    "score": "headline",
    "tested on": "tested_on",
    "shots": "shots",
    "split": "split_hash",
}


def overview(*runs: Run) -> Table:
    """What `fscil compare` prints, and the report begins with."""
    rows = []
    for run in runs:
        parts = [run.fields[name] for name in ("method", "head", "backbone.name")]
        summary = run.summary | metrics.summarise(run.sessions)
        session = f"{run.session} of {len(run.manifest.sessions) - 1}"
        rows.append([run.name, *parts, session, *(summary[key] for key in _SUMMARY.values())])
    return Table(
        title="Runs",
        note=f"Accuracies are in percent.{_caveats(runs)}",
        columns=["run", "method", "head", "backbone", "session", *_SUMMARY],
        rows=rows,
    )


def accuracy_by_session(*runs: Run, with_published: bool = True) -> Table:
    """Give each run's accuracy after each session, in a column named after the run.

    Args:
        runs: The runs to set side by side.
        with_published: Whether to add the papers' curves, if all the runs can stand beside them.
    """
    curves = [(run.name, [s["accuracy"] for s in run.sessions]) for run in runs]
    note = f"On the images of every class so far.{_caveats(runs)}"
    try:
        papers = [published(run) for run in runs if with_published]
    except UserError as reason:
        papers, note = [], f"{note} {reason}"
    if papers and any(other.rows != papers[0].rows for other in papers):
        note += " No published curve: the runs differ in their benchmark or backbone."
    elif papers:
        curves += [(name, papers[0][name]) for name in papers[0].columns[1:]]
        note += f" {papers[0].note}" + "".join(map(_budget, runs))
    return by_session("Accuracy by session", note, curves, papers[0].styles if papers else {})


def published(run: Run) -> Table:
    """Give the papers' curves for this run's data, protocol and backbone.

    Each is a column with a name such as `published: Comp-FSCIL`.

    Raises:
        UserError: No published curve is comparable with the run. The message says why.
    """
    config, sessions = run.manifest.config, run.manifest.sessions
    data, backbone = config["data"], config["backbone"]
    benchmark = BENCHMARKS.get(data["name"])
    with (THIRD_PARTY / "published.csv").open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if (row["data"], row["backbone"]) == (data["name"], backbone["name"])
        ]
    if benchmark is None:
        unlike = "data is none of the three benchmarks"
    elif not rows or backbone["frozen"] or bool(backbone["weights"]) != (data["name"] == "cub200"):
        unlike = "backbone is not one that the papers trained on this data"
    elif (
        tuple(len(session.class_names) for session in sessions) != benchmark.class_counts
        or any(len(s.shots) != benchmark.shot * len(s.class_names) for s in sessions[1:])
        or config["protocol"]["validation"]
        or any(config["protocol"].get(name) is not None for name in ("class_seed", "class_order"))
    ):
        unlike = "protocol is not the benchmark's"
    elif data["train_per_class"] or data["test_per_class"]:
        unlike = "data is reduced"
    else:
        papers = " and ".join(sorted({row["table_of"] for row in rows}))
        note = (
            f"Published figures were not measured here. They are from the tables of {papers}, for "
            "the official shots and full schedules; Comp-FSCIL's release picks its epoch on the "
            "test set."
        )
        curves = [
            (f"published: {row['method']}", list(map(float, row["accuracy_by_session"].split())))
            for row in rows
        ]
        return by_session(
            "Published accuracy", note, curves, {name: "published" for name, _ in curves}
        )
    raise UserError(f"No published curve is comparable with {run.name}: its {unlike}.")


def base_and_novel(*runs: Run) -> Table:
    """Give each run's accuracy on base and on novel classes, after each session."""
    curves = [
        (f"{run.name}: {kind}", [session[f"{kind}_accuracy"] for session in run.sessions])
        for run in runs
        for kind in ("base", "novel")
    ]
    note = "On the images of base classes, and of novel ones, choosing among all classes so far."
    return by_session(
        "Base against novel accuracy", note, curves, {name: "companion" for name, _ in curves[1::2]}
    )


def forgetting(run: Run) -> Table:
    """Give the accuracy on each session's classes (a column) after each session (a row)."""
    matrix = [session["accuracy_by_session"] for session in run.sessions]
    rows = [
        [f"after session {t}", *row, *[None] * (len(matrix) - len(row))]
        for t, row in enumerate(matrix)
    ]
    note = "A column follows one session's classes, choosing among all classes so far."
    if (fall := metrics.forgetting(matrix)) is not None:
        note += f" From their best to the end, they fall by {fall:.2f} on average."
    return Table(
        title=f"Forgetting in {run.name}",
        note=note,
        columns=["tested", *map(str, range(len(matrix)))],
        rows=rows,
        chart="matrix",
        across="classes of session",
    )


def confusion(run: Run) -> Table:
    """Count the test images of each class (a row) that were given each class (a column)."""
    names = run.class_names
    counts = np.zeros((len(names), len(names)), int)
    for scores, labels in run.scores():
        np.add.at(counts, (labels, scores[run.model.head.headline].argmax(axis=1)), 1)
    return Table(
        title=f"Confusion in {run.name}",
        note="A row is a true class, and a column a predicted one. "
        f"The first {run.base_classes} are the base classes.",
        columns=["true class", *names],
        rows=[[name, *row] for name, row in zip(names, counts.tolist(), strict=True)],
        chart="matrix",
        unit="images",
        across="predicted class",
    )


def commonest_mistakes(confusions: Table, count: int = 10) -> Table:
    names, counts = confusions.columns[1:], np.array([row[1:] for row in confusions.rows])
    np.fill_diagonal(counts, 0)
    worst = np.unravel_index(np.argsort(-counts, axis=None, kind="stable")[:count], counts.shape)
    return Table(
        title="The commonest mistakes",
        note="",
        columns=["true class", "predicted class", "images"],
        rows=[
            [names[i], names[j], int(counts[i, j])]
            for i, j in zip(*worst, strict=True)
            if counts[i, j]
        ],
    )


def by_session(
    title: str,
    note: str,
    curves: Sequence[tuple[str, Sequence[Any]]],
    styles: Mapping[str, Style] | None = None,
) -> Table:
    names, values = zip(*curves, strict=True)
    rows = [[session, *row] for session, row in enumerate(zip_longest(*values))]
    return Table(
        title=title,
        note=note,
        columns=["session", *names],
        rows=rows,
        chart="lines",
        styles=styles or {},
    )


def _budget(run: Run) -> str:
    epochs = (run.manifest.base_config or run.manifest.config)["train"]["epochs"]
    return f" {run.name} trained for {epochs} epochs, and its shots are {run.summary['shots']}."


def _caveats(runs: Sequence[Run]) -> str:
    return "".join(f" {note}" for note in caveats({run.name: [run] for run in runs}))
