import numpy as np
import pytest

from fscil_jax.scores import metrics


def test_a_session_by_hand():
    # Classes 0 and 1 are base; 2 and 3 came in a session each.
    labels = np.array([0, 0, 1, 1, 2, 2, 3])
    scores = np.array(
        [
            [9, 0, 0, 0],
            [9, 0, 0, 0],
            [0, 9, 0, 0],
            [0, 0, 9, 0],
            [0, 0, 9, 0],
            [9, 0, 5, 0],
            [9, 0, 5, 1],
        ]
    )
    figures = metrics.session_figures(metrics.choose(scores, 2), labels, [2, 1, 1])
    assert figures == {
        "accuracy": pytest.approx(400 / 7),
        "base_accuracy": 75,
        "novel_accuracy": pytest.approx(100 / 3),
        "novel_only_accuracy": pytest.approx(200 / 3),
        "harmonic_mean": pytest.approx(600 / 13),
        "accuracy_by_session": [75, 50, 0],
    }


def test_novel_figures_are_undefined_in_the_base_session():
    figures = metrics.session_figures(metrics.choose(np.eye(2), 2), np.array([0, 0]), [2])
    assert figures["accuracy"] == 50
    assert (
        figures["novel_accuracy"]
        is figures["novel_only_accuracy"]
        is figures["harmonic_mean"]
        is None
    )


def test_the_harmonic_mean_of_two_zeros_is_zero():
    figures = metrics.session_figures(metrics.choose(np.eye(2), 1), np.array([1, 0]), [1, 1])
    assert figures["harmonic_mean"] == 0


def test_a_run_by_hand():
    rows = [(80, [80]), (70, [85, 40]), (54, [60, 30, 20])]
    summary = metrics.summarise(
        [{"accuracy": a, "accuracy_by_session": by, "harmonic_mean": 1} for a, by in rows]
    )
    assert (summary["average_accuracy"], summary["performance_drop"]) == (68, 26)
    assert summary["forgetting"] == ((85 - 60) + (40 - 30)) / 2
