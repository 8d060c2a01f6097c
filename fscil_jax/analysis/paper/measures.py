"""Which figures of a run a table's columns hold."""

from statistics import fmean
from typing import NamedTuple

from fscil_jax.analysis.paper.grouping import Measure
from fscil_jax.analysis.run import Run
from fscil_jax.scores import metrics


class Metric(NamedTuple):
    key: str  # In a session's figures.
    title: str
    least_is_best: bool = False


METRICS = {
    "accuracy": Metric("accuracy", "Accuracy"),
    "base": Metric("base_accuracy", "Base accuracy"),
    "novel": Metric("novel_accuracy", "Novel accuracy"),
    "novel_only": Metric("novel_only_accuracy", "Novel-only accuracy"),
    "harmonic": Metric("harmonic_mean", "Harmonic mean"),
    "forgetting": Metric("forgetting", "Forgetting", least_is_best=True),
}
MEANINGS = {
    "Drop": "Drop is the first less the last.",
    "Harmonic": "Harmonic is the last session's harmonic mean of base and novel accuracy.",
}


def in_session(session: int, key: str) -> Measure:
    def measure(run: Run) -> float | None:
        if session >= len(run.sessions):
            return None
        if key == "forgetting":
            so_far = run.sessions[: session + 1 or None]
            return metrics.forgetting([figures["accuracy_by_session"] for figures in so_far])
        return run.sessions[session][key]

    return measure


def by_session(metric: Metric, sessions: int) -> dict[str, Measure]:
    """A column for each session, then those that sum them up."""
    columns = {str(session): in_session(session, metric.key) for session in range(sessions)}
    curve = list(columns.values())

    def average(run: Run) -> float | None:
        defined = [value for measure in curve if (value := measure(run)) is not None]
        return fmean(defined) if defined else None

    columns["Average"] = average
    if metric.key == "accuracy":
        columns["Drop"] = lambda run: run.summary["performance_drop"]
        columns["Harmonic"] = in_session(-1, "harmonic_mean")
    return columns


def in_brief(metric: Metric) -> dict[str, Measure]:
    """Few enough columns to leave room for an ablation's."""
    columns = {"First": in_session(0, metric.key), "Last": in_session(-1, metric.key)}
    if metric.key == "accuracy":
        columns["Harmonic"] = in_session(-1, "harmonic_mean")
    return columns
