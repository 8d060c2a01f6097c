"""Whether a method that tunes in sessions has harmed its backbone, or only its class vectors.

    python -m benchmarks.drift RUN [RUN ...]

It tests each run's last backbone again, with new prototypes from all of the training images.
No incremental learner could make those, as it no longer has the old images.
"""

import argparse

import numpy as np
from jaxtyping import Float

from benchmarks.measuring import print_header, print_row
from fscil_jax import metrics
from fscil_jax.analysis import Run
from fscil_jax.data.dataset import Examples
from fscil_jax.scores.pooled import cosine
from fscil_jax.training import devices

_CELL = "{accuracy:.2f} ({base_accuracy:.1f}, {novel_accuracy:.1f})"


def by_new_prototypes(run: Run) -> metrics.Figures:
    def pooled(examples: Examples) -> Float[np.ndarray, "k d"]:
        batches = run.model.extractor.stream(run.params, examples)
        return np.vstack([batch.pooled for batch in batches])

    train = Examples.joined(*(task.train for task in run.tasks))
    scores = np.asarray(cosine(pooled(run.test), train.class_means(pooled(train))))
    counts = [len(task.class_names) for task in run.tasks]
    return metrics.session_figures(metrics.choose(scores, counts[0]), run.test.labels, counts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="+", metavar="RUN")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    runs = [Run(path) for path in options.runs]
    print_header("Run", "By its own rule", "By new prototypes")
    for run in runs:
        tests = run.sessions[-1], by_new_prototypes(run)
        print_row([f"`{run.name}`", *map(_CELL.format_map, tests)])


if __name__ == "__main__":
    main()
