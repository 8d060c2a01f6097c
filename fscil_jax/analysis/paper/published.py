"""Other people's figures, and which of the shipped ones can stand beside a run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from fscil_jax.analysis.run import Run
from fscil_jax.core.errors import UserError, look_up
from fscil_jax.core.resources import published_figures
from fscil_jax.data.novel import NovelData
from fscil_jax.data.sources.benchmarks import BENCHMARKS


class Published(NamedTuple):
    """`curve` has None where a session's figure is unknown. `ours` names our implementation."""

    name: str
    curve: list[float | None]
    source: str = ""
    second_hand: bool = False
    note: str = ""
    ours: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} (published)†" if self.second_hand else f"{self.name} (published)"

    @property
    def figures(self) -> dict[str, float | None]:
        """By a table's column."""
        first, last = self.curve[0], self.curve[-1]
        known = [value for value in self.curve if value is not None]
        return {str(session): value for session, value in enumerate(self.curve)} | {
            "First": first,
            "Last": last,
            "Average": fmean(known) if known == self.curve else None,
            "Drop": None if first is None or last is None else first - last,
        }


def shipped(run: Run, names: Sequence[str] = ()) -> list[Published]:
    """The rows for this run's data, protocol and backbone: all, or those with these names."""
    records = [
        record
        for record in published_figures().values()
        if (record["data"], record["backbone"], record["other_protocol"])
        == (run.fields["data.name"], run.fields["backbone.name"], "")
    ]
    if unlike := _unlike_the_papers(run, has_rows=bool(records)):
        raise UserError(f"No published curve is comparable with {run.name}: its {unlike}.")
    rows = []
    for record in records:
        ends = record["first"], *[""] * (len(run.manifest.sessions) - 2), record["last"]
        curve = [float(x) if x else None for x in record["accuracy_by_session"].split() or ends]
        facts = record["source"], bool(record["second_hand"]), record["note"], record["ours"]
        rows.append(Published(record["method"], curve, *facts))
    known = {row.ours: row for row in reversed(rows) if row.ours}
    known |= {row.name.lower(): row for row in rows}
    return [look_up("published method", name.lower(), known) for name in names] or rows


def footnotes(rows: Sequence[Published]) -> list[str]:
    notes = ["Published figures were not measured here, and many pick their epoch on test images."]
    if sources := _by_text((row.name, row.source) for row in rows):
        notes.append(f"Sources: {'; '.join(sources)}.")
    if any(row.second_hand for row in rows):
        notes.append("† marks second-hand figures.")
    return notes + _by_text((row.name, row.note) for row in rows)


def _by_text(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Each text once, after the names that share it."""
    names = defaultdict(list)
    for name, text in pairs:
        names[text].append(name)
    return [f"{', '.join(sharing)}: {text}" for text, sharing in names.items() if text]


def _unlike_the_papers(run: Run, has_rows: bool) -> str | None:
    fields, sessions = run.fields, run.manifest.sessions
    if (benchmark := BENCHMARKS.get(fields["data.name"])) is None:
        return "data is none of the benchmarks"
    is_resnet = fields["backbone.name"].startswith("resnet")
    pretrained = not is_resnet or fields["data.name"] == "cub200"
    if (
        not has_rows
        or bool(fields["backbone.weights"]) != pretrained
        or (is_resnet and fields["backbone.frozen"])
    ):
        return "backbone is not one that the papers trained on this data"
    if (
        tuple(len(session.class_names) for session in sessions) != benchmark.class_counts
        or any(len(s.shots) != benchmark.shot * len(s.class_names) for s in sessions[1:])
        or fields["protocol.validation"]
        or fields["protocol.base_classes"] == 0
        or NovelData(**run.manifest.config.get("novel_data", {})).given
        or any(fields[f"protocol.{name}"] is not None for name in ("class_seed", "class_order"))
    ):
        return "protocol is not the benchmark's"
    if fields["data.train_per_class"] or fields["data.test_per_class"]:
        return "data is reduced"
    return None
