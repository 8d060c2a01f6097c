"""How accuracy moves from session to session, and where the mistakes go."""

from collections.abc import Sequence

import numpy as np

from fscil_jax.analysis.paper.comparing import caveats
from fscil_jax.analysis.paper.published import footnotes, shipped
from fscil_jax.analysis.run import Run, RunLike, one_run, runs_in
from fscil_jax.analysis.tables import Table, by_session
from fscil_jax.core.errors import UserError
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
        parts, summary = (*run.parts, run.fields["backbone.name"]), run.summary
        session = f"{run.session} of {len(run.manifest.sessions) - 1}"
        rows.append([run.name, *parts, session, *(summary[key] for key in _SUMMARY.values())])
    return Table(
        title="Runs",
        note=f"Accuracies are in percent.{_caveats(runs)}",
        columns=["run", "method", "head", "backbone", "session", *_SUMMARY],
        rows=rows,
    )


def accuracy_by_session(*runs: RunLike, with_published: bool = True) -> Table:
    """Give each run's accuracy after each session, in a column named after the run.

    Args:
        runs: The runs to set side by side. A sweep stands for all of its runs.
        with_published: Whether to add the papers' curves, if all the runs can stand beside them.
    """
    opened = runs_in(runs)
    curves = [(run.name, [s["accuracy"] for s in run.sessions]) for run in opened]
    note = f"On the images of every class so far.{_caveats(opened)}"
    try:
        papers = [published(run) for run in opened if with_published]
    except UserError as reason:
        papers, note = [], f"{note} {reason}"
    if papers and any(other.rows != papers[0].rows for other in papers):
        note += " No published curve: the runs differ in their benchmark or backbone."
    elif papers:
        curves += [(name, papers[0][name]) for name in papers[0].columns[1:]]
        note += f" {papers[0].note}" + "".join(map(_budget, opened))
    return by_session(
        "Accuracy by session", note, curves, styles=papers[0].styles if papers else {}
    )


def published(run: RunLike) -> Table:
    """Give the papers' curves for this run's data, protocol and backbone.

    Each is a column with a name such as `published: Comp-FSCIL`.

    Raises:
        UserError: No published curve is comparable with the run. The message says why.
    """
    rows = [row for row in shipped(one_run(run)) if None not in row.curve]
    if not rows:
        raise UserError("The published rows for this backbone have no figure for each session.")
    curves = [(f"published: {row.name}", row.curve) for row in rows]
    marked = (row._replace(name=f"{row.name}†") if row.second_hand else row for row in rows)
    styles = {name: "published" for name, _ in curves}
    return by_session(
        "Published accuracy", " ".join(footnotes(list(marked))), curves, styles=styles
    )


def base_and_novel(*runs: RunLike) -> Table:
    """Give each run's accuracy on base and on novel classes, after each session."""
    curves = [
        (f"{run.name}: {kind}", [session[f"{kind}_accuracy"] for session in run.sessions])
        for run in runs_in(runs)
        for kind in ("base", "novel")
    ]
    note = "On the images of base classes, and of novel ones, choosing among all classes so far."
    styles = {name: "companion" for name, _ in curves[1::2]}
    return by_session("Base against novel accuracy", note, curves, styles=styles)


def forgetting(run: RunLike) -> Table:
    """Give the accuracy on each session's classes (a column) after each session (a row)."""
    run = one_run(run)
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


def confusion(run: RunLike) -> Table:
    """Count the test images of each class (a row) that were given each class (a column)."""
    run = one_run(run)
    names = run.class_names
    counts = np.zeros((len(names), len(names)), int)
    for scores, labels in run.scores():
        np.add.at(counts, (labels, scores[run.model.head.headline].argmax(axis=1)), 1)
    return Table(
        title=f"Confusion in {run.name}",
        note="A row is a true class, and a column a predicted one. "
        f"{run.base_classes} are base classes, which come first.",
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


def _budget(run: Run) -> str:
    epochs = (run.manifest.base_config or run.manifest.config)["train"]["epochs"]
    return f" {run.name} trained for {epochs} epochs, and its shots are {run.summary['shots']}."


def _caveats(runs: Sequence[Run]) -> str:
    return "".join(f" {note}" for note in caveats({run.name: [run] for run in runs}))
