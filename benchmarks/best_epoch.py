"""What choosing the epoch on test images would add. A diagnostic, and never a result.

    python -m benchmarks.best_epoch RUN [FIELD=VALUE ...] [--first-epoch=60]

Start it beside a run that is training. After each epoch it does what Comp-FSCIL's release does:
it enrols every novel class from a fresh random view of its shots, and tests. The fields replace
the run's, as in data.path=PATH. Rows go to best_epoch.csv in the run folder, so it may be stopped
and started again.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.bench import Fields, parse_fields
from fscil_jax import console
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.plan import make_plan
from fscil_jax.experiment.evaluation import Evaluator
from fscil_jax.learner.model import Model
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training.partition import complete
from fscil_jax.trees import Tree

Row = dict[str, float]


def follow(run: Path, fields: Fields, first_epoch: int) -> list[Row]:
    folder, file = RunFolder(run), run / "best_epoch.csv"
    settings = Settings.of(read_config(run / "run.json", fields))
    tasks = make_plan(settings.data, settings.protocol, settings.shot_seed).tasks
    model = Model(settings, folder.read_manifest().architecture)
    evaluate = Evaluator(model, tasks)
    lines = file.read_text().splitlines() if file.exists() else []
    rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(lines)]

    def record(epoch: int, params: Tree) -> None:
        fresh = model.with_settings(settings.model_copy(update={"seed": settings.seed + epoch}))
        with console.muted():
            for index, task in enumerate(tasks):
                session = fresh.session([t.class_names for t in tasks[: index + 1]], task.train)
                params = fresh.learn(params, session) if index else fresh.conclude(params, session)
            scores = evaluate(params, len(tasks) - 1).figures["scores"]
        rows.append({"epoch": epoch} | {name: each["accuracy"] for name, each in scores.items()})
        with file.open("w", newline="") as out:
            writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

    per_epoch = max(1, len(tasks[0].train) // settings.train.batch_size)
    seen = {row["epoch"] for row in rows}
    # A run keeps only its newest snapshots, so epochs queue here if testing is the slower.
    with ThreadPoolExecutor(1) as queue:
        tests = []
        for epoch, params in _newest_epochs(folder, per_epoch, settings.train.epochs):
            if epoch >= first_epoch and epoch not in seen:
                seen.add(epoch)
                tests.append(queue.submit(record, epoch, complete(params)))
            for test in tests:
                if test.done():
                    test.result()  # Raises what it raised.
    for test in tests:
        test.result()
    return rows


def _newest_epochs(folder: RunFolder, per_epoch: int, epochs: int) -> Iterator[tuple[int, Tree]]:
    """Looks again every few seconds, until the base session has ended."""
    while 0 not in folder.saved_sessions():
        if (snapshot := folder.newest_snapshot(0)) and snapshot[0][2] % per_epoch == 0:
            yield snapshot[0][2] // per_epoch, snapshot[1]["params"]
        time.sleep(20)
    yield epochs, folder.load_session(0) | {"head": {}}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--first-epoch", type=int, default=60)
    options = parser.parse_args()
    rows = follow(options.run, parse_fields(options.fields), options.first_epoch)
    print(f"Last-session accuracy over {len(rows)} epochs")
    for score in sorted(rows[-1].keys() - {"epoch"}):
        best = max(rows, key=lambda row: row[score])
        last = f"{rows[-1][score]:.2f} at the end"
        print(f"{score}: {last}, {best[score]:.2f} at epoch {best['epoch']:g}")


if __name__ == "__main__":
    main()
