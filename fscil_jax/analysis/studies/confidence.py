"""Whether a run's probabilities, and its answer "none of these", can be believed."""

import numpy as np
from scipy.special import softmax

from fscil_jax.analysis.run import RunLike, one_run
from fscil_jax.analysis.tables import Table
from fscil_jax.scores.estimators.calibration import expected_error


def calibration(run: RunLike) -> Table:
    """Set confidence beside accuracy on the test images, which had no part in calibrating.

    There is a row for all images, for those of base classes and for those of novel ones. It also
    says how often the answer is "none of these". The run must have been calibrated.
    """
    run = one_run(run)
    temperature, threshold = run.learner.temperature, run.learner.threshold
    scores = np.concatenate([batch[run.model.head.headline] for batch, _ in run.scores()])
    labels, base = run.test.labels, run.base_classes
    probabilities = softmax(scores.astype(float) / temperature, axis=1)
    absent = np.where(np.arange(scores.shape[1]) == labels[:, None], -np.inf, scores)
    shares = scores.argmax(axis=1) == labels, probabilities.max(axis=1)
    refused = [each.max(axis=1) < threshold for each in (scores, absent)]
    groups = {"all": labels >= 0, "base": labels < base, "novel": labels >= base}
    return Table(
        title=f"Calibration of {run.name} (%)",
        note="The error is the mean gap between confidence and accuracy, over 15 bins. The last "
        'two columns are how often the answer is "none of these": as things are, and if the '
        "image's own class were unknown.",
        columns=["images", "accuracy", "confidence", "error", "refused", "refused if unknown"],
        rows=[
            [
                name,
                *(100 * float(share[some].mean()) for share in shares),
                expected_error(probabilities[some], labels[some]),
                *(100 * float(share[some].mean()) for share in refused),
            ]
            for name, some in groups.items()
            if some.any()
        ],
    )
