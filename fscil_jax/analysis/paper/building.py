"""From runs to the rows of a paper's table."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from fscil_jax.analysis.paper.comparing import caveats, training_differences
from fscil_jax.analysis.paper.grouping import Group, Measure, estimate, grouped
from fscil_jax.analysis.paper.layouts import PaperTable, Row
from fscil_jax.analysis.run import Run, RunLike, finished_runs
from fscil_jax.analysis.studies import accuracy
from fscil_jax.core.console import warn
from fscil_jax.core.errors import look_up

_SUMMARY: dict[str, Measure] = {
    "Average": lambda run: run.summary["average_accuracy"],
    "Drop": lambda run: run.summary["performance_drop"],
    "Harmonic": lambda run: run.summary["harmonic_mean"],
}
_CAPTION = (
    "Accuracy (%) by session. Drop is the first less the last, and Harmonic the last session's "
    "harmonic mean of base and novel accuracy."
)


def table(
    *runs: RunLike, published: bool | Sequence[str] = False, baseline: str | None = None
) -> PaperTable:
    """Give a row for each experiment among these runs, averaged over its seeds and draws.

    Args:
        runs: Run folders, or folders of them such as a sweep's.
        published: Whether to add the papers' rows for this benchmark, or the names of some.
        baseline: A row's name. Each row then has its last accuracy's paired difference from it.
    """
    groups = grouped(every := finished_runs(runs))
    sessions = range(max(len(run.sessions) for run in every))
    measures = {str(session): in_session(session, "accuracy") for session in sessions}
    found = replace(tabulated(groups, measures | _SUMMARY), caption=_CAPTION)
    if baseline is not None:
        found = _with_gains(found, groups, look_up("row", baseline, {g.name: g for g in groups}))
    if published:
        found = _with_published(found, every[0], published)
    for caveat in found.caveats:
        warn(caveat)
    return found


def tabulated(
    groups: Sequence[Group], measures: Mapping[str, Measure], known: Collection[str] = ()
) -> PaperTable:
    """A column for each measure. The `known` fields need no caveat: the rows' labels state them."""
    runs = {group.name: group.runs.values() for group in groups}
    return PaperTable(
        columns=list(measures),
        rows=[
            Row(group.name, len(group.runs), [estimate(group.values(m)) for m in measures.values()])
            for group in groups
        ],
        meaning=_meaning(groups),
        caveats=caveats(runs, known),
        training=training_differences(runs),
    )


def in_session(session: int, key: str) -> Measure:
    return lambda run: run.sessions[session][key] if session < len(run.sessions) else None


def _meaning(groups: Sequence[Group]) -> list[str]:
    """What the figures were measured on, and what their intervals are over."""
    tested_on = {run.summary["tested_on"] for group in groups for run in group.runs.values()}
    notes = [f"Measured on {' or '.join(sorted(tested_on))} images."]
    samples = []
    for group in groups:
        if (seeds := len({seed for seed, _ in group.runs})) > 1:
            samples.append(f"{seeds} seeds")
        elif len(group.runs) > 1:
            samples.append(f"{len(group.runs)} draws of the shots on one base session")
    if samples:
        notes.append(f"± is Student's 95 % interval over {' or '.join(dict.fromkeys(samples))}.")
    return notes


def _with_gains(found: PaperTable, groups: Sequence[Group], baseline: Group) -> PaperTable:
    last = in_session(-1, "accuracy")
    theirs, rows, unpaired = baseline.values(last), [], []
    for group, row in zip(groups, found.rows, strict=True):
        gains = {at: x - theirs[at] for at, x in group.values(last).items() if at in theirs}
        rows.append(
            row._replace(cells=[*row.cells, None if group is baseline else estimate(gains)])
        )
        if group.runs.keys() != baseline.runs.keys():
            unpaired.append(f"{len(gains)} of the {row.runs} runs of {group.name} have a pair.")
    gain = f"Gain is the last session's, over {baseline.name} with the same seed and shots."
    return replace(
        found,
        columns=[*found.columns, "Gain"],
        rows=rows,
        meaning=[*found.meaning, gain],
        caveats=[*found.caveats, *unpaired],
    )


def _with_published(found: PaperTable, run: Run, wanted: bool | Sequence[str]) -> PaperTable:
    curves, rows = accuracy.published(run), list(found.rows)
    names = {name.removeprefix("published: ").lower(): name for name in curves.columns[1:]}
    if isinstance(wanted, bool | str):
        wanted = [wanted] if isinstance(wanted, str) else list(names)
    for name in (look_up("published method", name.lower(), names) for name in wanted):
        curve = curves[name]
        figures = {str(session): value for session, value in enumerate(curve)}
        figures |= {"Average": fmean(curve), "Drop": curve[0] - curve[-1]}
        cells = [(figures[column], None) if column in figures else None for column in found.columns]
        rows.append(Row(name.removeprefix("published: "), None, cells))
    return replace(found, rows=rows, meaning=[*found.meaning, curves.note])
