"""Whether a method that tunes in sessions has harmed its backbone, or only its class vectors.

    python -m benchmarks.drift RUN [RUN ...]

It sets each run's last session beside new prototypes, from at most 100 training images a class:
under the backbone as the last session left it, and as the base session did. No incremental learner
could make the former, as they need the old images.
"""

import argparse

import numpy as np

from benchmarks.measuring import print_header, print_row
from fscil_jax import metrics
from fscil_jax.analysis import Run
from fscil_jax.data.dataset import Examples
from fscil_jax.scores.pooled import cosine
from fscil_jax.training import devices

IMAGES_PER_CLASS = 100


def by_new_prototypes(run: Run, backbone_after: int) -> metrics.Figures:
    """The run's last test again, under the backbone that the given session left."""
    params = run.folder.load_session(backbone_after)

    def pooled(examples: Examples) -> np.ndarray:
        return np.vstack([batch.pooled for batch in run.model.extractor.stream(params, examples)])

    train = Examples.joined(*(task.train for task in run.tasks))
    some = train[
        np.hstack([group[:IMAGES_PER_CLASS] for group in train.positions_by_class().values()])
    ]
    scores = np.asarray(cosine(pooled(run.test), some.class_means(pooled(some))))
    counts = [len(task.class_names) for task in run.tasks]
    return metrics.session_figures(metrics.choose(scores, counts[0]), run.test.labels, counts)


def print_table(runs: list[Run]) -> None:
    print_header("Run", "Its own rule", "New prototypes", "The same, before any tuning")
    for run in runs:
        tests = run.sessions[-1], by_new_prototypes(run, run.session), by_new_prototypes(run, 0)
        cell = "{accuracy:.2f} ({base_accuracy:.1f}, {novel_accuracy:.1f})"
        print_row([f"`{run.name}`", *(cell.format_map(figures) for figures in tests)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="+", metavar="RUN")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    print_table([Run(path) for path in options.runs])


if __name__ == "__main__":
    main()
