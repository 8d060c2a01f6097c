"""What choosing the epoch on test images would add. A diagnostic, and never a result.

    python -m benchmarks.best_epoch RUN [--data=PATH] [--first-epoch=60]

Start it beside a run that is training. After each epoch it does what Comp-FSCIL's release does:
it enrols every novel class from a fresh random view of its shots, and tests. Rows go to
best_epoch.csv in the run folder, so it may be stopped and started again.
"""

import argparse
import csv
import time
from pathlib import Path

from fscil_jax import console
from fscil_jax.config.settings import Settings
from fscil_jax.data.plan import make_plan
from fscil_jax.experiment.evaluation import Evaluator
from fscil_jax.learner.model import Model
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training.partition import complete
from fscil_jax.trees import Tree

Row = dict[str, float]


def follow(run: str, data: str | None, first_epoch: int) -> list[Row]:
    folder, file = RunFolder(run), Path(run) / "best_epoch.csv"
    manifest = folder.read_manifest()
    config = manifest.config | {"data": manifest.config["data"] | ({"path": data} if data else {})}
    settings = Settings.of(config)
    tasks = make_plan(settings.data, settings.protocol, settings.shot_seed).tasks
    model = Model(settings, manifest.architecture)
    evaluate = Evaluator(model, tasks)
    per_epoch = max(1, len(tasks[0].train) // settings.train.batch_size)
    lines = file.read_text().splitlines() if file.exists() else []
    rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(lines)]

    def test(epoch: int, params: Tree) -> Row:
        fresh = model.with_settings(settings.model_copy(update={"seed": settings.seed + epoch}))
        for index, task in enumerate(tasks):
            session = fresh.session([t.class_names for t in tasks[: index + 1]], task.train)
            params = fresh.learn(params, session) if index else fresh.conclude(params, session)
        scores = evaluate(params, len(tasks) - 1).figures["scores"]
        return {"epoch": epoch} | {name: figures["accuracy"] for name, figures in scores.items()}

    while True:
        finished, epoch, params = 0 in folder.saved_sessions(), 0, Tree()
        if finished:
            epoch, params = settings.train.epochs, folder.load_session(0) | {"head": {}}
        elif (snapshot := folder.newest_snapshot(0)) and snapshot[0][2] % per_epoch == 0:
            epoch, params = snapshot[0][2] // per_epoch, snapshot[1]["params"]
        if params and epoch >= first_epoch and all(row["epoch"] != epoch for row in rows):
            with console.muted():
                rows.append(test(epoch, complete(params)))
            with file.open("w", newline="") as out:
                writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
        if finished:
            return rows
        time.sleep(20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--data")
    parser.add_argument("--first-epoch", type=int, default=60)
    *_, last = found = follow(**vars(parser.parse_args()))
    print(f"Last-session accuracy over {len(found)} epochs")
    for score in sorted(last.keys() - {"epoch"}):
        best = max(found, key=lambda row: row[score])
        print(
            f"{score}: {last[score]:.2f} at the end, {best[score]:.2f} at epoch {best['epoch']:g}"
        )
