"""From the scores of labelled images: a softmax temperature, and a score that means "unknown"."""

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

Scores = Float[np.ndarray, "B C"]
Labels = Int[np.ndarray, " B"]


def temperature(scores: Scores, labels: Labels) -> float:
    """The one of least cross-entropy (Guo et al. 2017).

    One more image is imagined to be of its best wrong class. Otherwise a sample without mistakes
    would drive the temperature to 0, and promise certainty.
    """
    unit, rows, scores = (
        float(scores.std(axis=1).mean()) or 1.0,
        np.arange(len(labels)),
        scores.astype(float),
    )
    runner_up, doubt = _without_own(scores, labels).argmax(axis=1), 1 / (len(labels) + 2)

    def loss(log_sharpness: float) -> float:
        logs = special.log_softmax(scores * np.exp(log_sharpness) / unit, axis=1)
        return -np.mean((1 - doubt) * logs[rows, labels] + doubt * logs[rows, runner_up])

    return unit / float(np.exp(optimize.minimize_scalar(loss, bounds=(-7, 7)).x))


def threshold(of_known: Scores, of_unknown: Scores) -> float:
    """The top score that best tells known classes from unknown ones, given as many of each."""
    known, unknown = np.sort(of_known.max(axis=1)), np.sort(of_unknown.max(axis=1))
    values = np.unique([known, unknown]).astype(float)
    cuts = (values + np.append(values[0], values[:-1])) / 2
    merit = np.searchsorted(unknown, cuts) - np.searchsorted(known, cuts)
    return float(np.median(cuts[merit == merit.max()]))


def expected_error(probabilities: Scores, labels: Labels, bins: int = 15) -> float:
    """The mean gap, in points, between confidence and accuracy over equally wide bins."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    place = np.minimum((confidence * bins).astype(int), bins - 1)
    return 100 * float(np.abs(np.bincount(place, confidence - right)).sum()) / len(labels)


def _without_own(scores: Scores, labels: Labels) -> Scores:
    return np.where(np.arange(scores.shape[1]) == labels[:, None], -np.inf, scores)
