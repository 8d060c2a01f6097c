"""Predictions in, percentages out. docs/protocols.md defines every figure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

Figures = dict[str, Any]
Repeat = tuple[int, str]  # The base session's seed, and what tells its draw from the others.
Estimate = tuple[float, float | None]  # A mean, and its spread.


def choose(scores: Float[np.ndarray, "B C"], base_classes: int) -> Int[np.ndarray, "B 2"]:
    """Each image's best class among all, and among the novel ones (-1 while there are none)."""
    novel = scores[:, base_classes:]
    best_novel = base_classes + novel.argmax(axis=1) if novel.shape[1] else np.full(len(scores), -1)
    return np.stack([scores.argmax(axis=1), best_novel], axis=1)


def session_figures(
    choices: Int[np.ndarray, "T 2"], labels: Int[np.ndarray, " T"], class_counts: Sequence[int]
) -> Figures:
    """The figures of one session, given how many classes each session so far has brought."""
    right, right_among_novel = (choices == labels[:, None]).T
    taught_in = np.searchsorted(np.cumsum(class_counts), labels, side="right")
    base, novel = _percent(right[taught_in == 0]), _percent(right[taught_in > 0])
    return {
        "accuracy": _percent(right),
        "base_accuracy": base,
        "novel_accuracy": novel,
        "novel_only_accuracy": _percent(right_among_novel[taught_in > 0]),
        "harmonic_mean": _harmonic_mean(base, novel),
        "accuracy_by_session": [_percent(right[taught_in == j]) for j in range(len(class_counts))],
    }


def summarise(sessions: Sequence[Figures]) -> Figures:
    """The figures of a whole run."""
    accuracies = [session["accuracy"] for session in sessions]
    matrix = [session["accuracy_by_session"] for session in sessions]
    return {
        "first_accuracy": accuracies[0],
        "last_accuracy": accuracies[-1],
        "average_accuracy": fmean(accuracies),
        "performance_drop": accuracies[0] - accuracies[-1],
        "harmonic_mean": sessions[-1]["harmonic_mean"],
        "forgetting": forgetting(matrix),
        "accuracy_matrix": matrix,
    }


def forgetting(matrix: Sequence[Sequence[Any]]) -> float | None:
    """The mean fall from each earlier session's best, over those whose classes have test images."""
    *earlier, last = matrix
    tested = (j for j in range(len(earlier)) if last[j] is not None)
    falls = [max(row[j] for row in earlier[j:]) - last[j] for j in tested]
    return fmean(falls) if falls else None


def estimate(values: Mapping[Repeat, float], spread: str = "interval") -> Estimate | None:
    """Draws on one base session are not independent, so with several seeds they are averaged."""
    by_seed = defaultdict(list)
    for (seed, _), value in values.items():
        by_seed[seed].append(value)
    samples = list(map(fmean, by_seed.values()) if len(by_seed) > 1 else values.values())
    if not samples:
        return None
    if len(samples) == 1 or spread == "none":
        return fmean(samples), None
    width = np.std(samples, ddof=1)
    if spread == "interval":
        width *= stdtrit(len(samples) - 1, 0.975) / len(samples) ** 0.5
    return fmean(samples), float(width)


def _percent(right: Bool[np.ndarray, " T"]) -> float | None:
    return 100 * int(right.sum()) / len(right) if len(right) else None


def _harmonic_mean(a: float | None, b: float | None) -> float | None:
    if a is None or b is None:
        return None
    return 2 * a * b / (a + b) if a + b else 0.0
