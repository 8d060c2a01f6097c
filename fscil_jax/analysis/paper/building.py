"""From runs to the rows of a paper's table."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fscil_jax.analysis.paper import ablating, costs, measures, own_rows
from fscil_jax.analysis.paper.comparing import caveats, training_differences
from fscil_jax.analysis.paper.grouping import Group, Measure, grouped
from fscil_jax.analysis.paper.layouts import PaperTable, Row
from fscil_jax.analysis.paper.published import Published, footnotes, shipped
from fscil_jax.analysis.run import RunLike, runs_in
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError, look_up, unknown
from fscil_jax.scores.metrics import estimate

_SPREADS = {"interval": "Student's 95 % interval", "std": "the standard deviation", "none": ""}


def table(
    *runs: RunLike,
    published: bool | Sequence[str] = False,
    published_from: str | os.PathLike[str] | None = None,
    baseline: str | None = None,
    metric: str = "accuracy",
    spread: str = "interval",
    names: Mapping[str, str] | None = None,
    ablation: bool | Sequence[str] = False,
    cost: bool = False,
) -> PaperTable:
    """Give a row for each experiment among these runs, averaged over its seeds and draws.

    Args:
        runs: Run folders, or folders of them such as a sweep's.
        published: Whether to add the papers' rows for this benchmark, or the names of some.
        published_from: A CSV file of more such rows, with a header such as `method,0,1,2`.
        baseline: A row's name. Each row then has its last figure's paired difference from it.
        metric: One of `accuracy`, `base`, `novel`, `novel_only`, `harmonic` and `forgetting`.
        spread: `interval` for Student's at 95 %, `std` for the standard deviation, or `none`.
        names: What to print for a row, a method, a head or a field, such as `{"comp": "Ours"}`.
            Named rows come last, in this order.
        ablation: Whether to give a column of ticks to each field that sets a method's rows apart,
            or the names of the fields. Only the first and last sessions are then shown.
        cost: Whether to give sizes and times in place of accuracies. It opens each row's model.

    Example:
        ```python
        found = analysis.table("runs/paper", spread="std", names={"comp": "Comp-FSCIL"})
        print(found.to_latex())
        analysis.plot(found).savefig("curves.pdf")
        ```
    """
    chosen = look_up("metric", metric, measures.METRICS)
    look_up("spread", spread, _SPREADS)
    if cost and (published or published_from or baseline or metric != "accuracy"):
        raise UserError("A table of costs has no published rows, baseline or metric.")
    if published and metric != "accuracy":
        raise UserError("The shipped published rows have accuracy alone. Use --published-from.")
    groups = grouped(runs_in(runs, finished=True))
    papers = _papers(groups, published, published_from, metric)
    ticked = ablating.fields_of(groups, _listed(ablation)) if ablation else []
    groups.sort(key=lambda group: _place(group, list(names or ())))
    names = _checked(names or {}, groups, papers)
    labelled = _labelled(groups, names)
    known = {*ticked, *_shown_by_names(groups, names)}

    if cost:
        columns, notes = costs.measured(labelled)
        found = tabulated(labelled, columns, known, "none")
        found = replace(found, unit=None, caption=costs.CAPTION, meaning=notes)
    else:
        found = _of_metric(labelled, chosen, known, spread, brief=bool(ticked))
    if baseline is not None:
        by_name = {g.name: g for g in labelled}
        by_name |= {group.name: g for group, g in zip(groups, labelled, strict=True)}
        found = _with_gains(found, labelled, look_up("row", baseline, by_name), chosen.key)
    if ticked:
        found = _with_ticks(found, groups, ticked, names, keeps_method=bool(papers))
    if papers:
        found = _with_published(found, [p._replace(name=names.get(p.name, p.name)) for p in papers])
    for caveat in found.caveats:
        warn(caveat)
    return found


def tabulated(
    groups: Sequence[Group],
    columns: Mapping[str, Measure],
    known: Collection[str] = (),
    spread: str = "interval",
) -> PaperTable:
    """A column for each measure. The `known` fields need no caveat: the rows' labels state them."""
    runs = {group.name: group.runs.values() for group in groups}
    unlike, rows, details = training_differences(runs), [], []
    for group in groups:
        cells = [estimate(group.values(measure), spread) for measure in columns.values()]
        rows.append(Row(group.name, len(group.runs), cells))
        own = (f"{name}={of[group.name]}" for name, of in unlike.items() if group.name in of)
        details.append({"Training": ", ".join(own)} if unlike else {})
    return PaperTable(
        columns=list(columns),
        rows=rows,
        labels=[{"Method": row.name, "Runs": str(row.runs)} for row in rows],
        details=details,
        spread=spread,
        meaning=_meaning(groups, spread),
        caveats=caveats(runs, known),
    )


def _of_metric(
    groups: Sequence[Group],
    metric: measures.Metric,
    known: Collection[str],
    spread: str,
    brief: bool,
) -> PaperTable:
    sessions = max(len(group.first.sessions) for group in groups)
    every = measures.in_brief(metric) if brief else measures.by_session(metric, sessions)
    # The base session has no novel classes.
    columns = {name: of for name, of in every.items() if any(g.values(of) for g in groups)}
    if not columns:
        raise UserError(f"{metric.title} needs a session after the base session.")
    unit = f"{metric.title} (%)"
    when = "in the first and last sessions" if brief else "by session"
    explained = (sentence for name, sentence in measures.MEANINGS.items() if name in columns)
    return replace(
        tabulated(groups, columns, known, spread),
        best={name: min if metric.least_is_best or name == "Drop" else max for name in columns},
        unit=unit,
        caption=" ".join([f"{unit} {when}.", *explained]),
    )


def _checked(
    names: Mapping[str, str], groups: Sequence[Group], papers: Sequence[Published]
) -> dict[str, str]:
    """Where a method has only one head among the rows, its name stands for the two."""
    nameable, kinds = {paper.name for paper in papers}, defaultdict(set)
    for group in groups:
        nameable |= {group.name, group.kind, *group.first.parts, *group.first.fields, *group.apart}
        kinds[group.first.parts[0]].add(group.kind)
    if strangers := [name for name in names if name not in nameable]:
        raise unknown("row, method or field", strangers[0], nameable)
    whole = {min(kinds[name]): new for name, new in names.items() if len(kinds[name]) == 1}
    return whole | dict(names)


def _place(group: Group, named: Sequence[str]) -> int:
    """Where its row or its method is among the names. Unnamed rows go first."""
    own = group.name, group.kind, group.first.parts[0]
    return next((named.index(name) for name in own if name in named), -1)


def _labelled(groups: Sequence[Group], names: Mapping[str, str]) -> list[Group]:
    labelled = [replace(group, name=group.label(names)) for group in groups]
    name, uses = Counter(group.name for group in labelled).most_common(1)[0]
    if uses > 1:
        raise UserError(f"{uses} rows would be named {name!r}. Give them different names.")
    return labelled


def _shown_by_names(groups: Sequence[Group], names: Mapping[str, str]) -> set[str]:
    """The fields whose value is in the label of every row that has one."""
    shown = {name for group in groups for name in group.apart}
    for group in groups:
        stated = () if group.name in names else group.apart
        shown -= group.first.fields.keys() - stated
    return shown


def _meaning(groups: Sequence[Group], spread: str) -> list[str]:
    """What the figures were measured on, and what their spreads are over."""
    tested_on = {group.first.summary["tested_on"] for group in groups}
    notes = [f"Measured on {' or '.join(sorted(tested_on))} images."]
    samples = []
    for group in groups:
        if (seeds := len({seed for seed, _ in group.runs})) > 1:
            samples.append(f"{seeds} seeds")
        elif len(group.runs) > 1:
            samples.append(f"{len(group.runs)} draws of the shots on one base session")
    if samples and spread != "none":
        notes.append(f"± is {_SPREADS[spread]} over {' or '.join(dict.fromkeys(samples))}.")
    return notes


def _with_gains(
    found: PaperTable, groups: Sequence[Group], baseline: Group, key: str
) -> PaperTable:
    last = measures.in_session(-1, key)
    theirs, rows, unpaired = baseline.values(last), [], []
    for group, row in zip(groups, found.rows, strict=True):
        gains = {at: x - theirs[at] for at, x in group.values(last).items() if at in theirs}
        gain = None if group is baseline else estimate(gains, found.spread)
        rows.append(row._replace(cells=[*row.cells, gain]))
        if group.runs.keys() != baseline.runs.keys():
            most = max(len(group.runs), len(baseline.runs))
            unpaired.append(f"The gain of {group.name} rests on {len(gains)} of {most} pairs.")
    meaning = f"Gain is the last session's, over {baseline.name} with the same seed and shots."
    return replace(
        found,
        columns=[*found.columns, "Gain"],
        rows=rows,
        meaning=[*found.meaning, meaning],
        caveats=[*found.caveats, *unpaired],
    )


def _with_ticks(
    found: PaperTable,
    groups: Sequence[Group],
    fields: Sequence[str],
    names: Mapping[str, str],
    keeps_method: bool,
) -> PaperTable:
    columns = ablating.columns(groups, fields, names)
    methods = [group.label(names, without=fields) for group in groups]
    if keeps_method or len(set(methods)) > 1:
        columns = {"Method": methods} | columns
    values = [{name: str(g.first.fields.get(name, "")) for name in fields} for g in groups]
    return replace(
        found,
        labels=[
            dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
        ],
        details=[{**ours, **more} for ours, more in zip(values, found.details, strict=True)],
    )


def _papers(
    groups: Sequence[Group],
    published: bool | Sequence[str],
    file: str | os.PathLike[str] | None,
    metric: str,
) -> list[Published]:
    """A user's row replaces a shipped one of the same name."""
    rows = shipped(groups[0].first, _listed(published)) if published else []
    if file is not None:
        rows += own_rows.read(file, groups[0].first, metric)
    return list({row.name.lower(): row for row in rows}.values())


def _with_published(found: PaperTable, papers: Sequence[Published]) -> PaperTable:
    rows, labels, details = list(found.rows), list(found.labels), list(found.details)
    for paper in papers:
        figures = map(paper.figures.get, found.columns)
        rows.append(Row(paper.name, None, [None if x is None else (x, None) for x in figures]))
        labels.append({"Method": paper.label, "Runs": "-"})
        hand = "yes" if paper.second_hand else ""
        details.append({"Reference": paper.source, "Second-hand": hand})
    meaning = [*found.meaning, *footnotes(papers)]
    return replace(found, rows=rows, labels=labels, details=details, meaning=meaning)


def _listed(names: bool | Sequence[str]) -> Sequence[str]:
    """True stands for no choice among them."""
    if isinstance(names, bool):
        return ()
    return [names] if isinstance(names, str) else names
