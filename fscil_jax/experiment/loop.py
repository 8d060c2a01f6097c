"""From a config to its results."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from fscil_jax import console, paths
from fscil_jax.caching import LastUsed
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data import inspection
from fscil_jax.data.identity import fingerprint, sample_colours
from fscil_jax.data.plan import Plan, used_images
from fscil_jax.data.sources.benchmarks import BENCHMARKS
from fscil_jax.data.sources.opening import FromPython
from fscil_jax.errors import UserError
from fscil_jax.experiment import origins, tracking
from fscil_jax.experiment.evaluation import Evaluator
from fscil_jax.experiment.identity import (
    as_recorded,
    check_folder,
    default_folder,
    kept_defaults,
    plan_of,
)
from fscil_jax.experiment.origins import Work
from fscil_jax.experiment.sessions import Experiment
from fscil_jax.experiment.writer import RunWriter
from fscil_jax.interface import Tree
from fscil_jax.learner import provenance
from fscil_jax.learner.embedder import Embedder
from fscil_jax.learner.model import Model
from fscil_jax.storage.run_folder import Manifest, RunFolder, SessionRecord
from fscil_jax.training import devices
from fscil_jax.training.memory import check_accumulation


def run(
    config: ConfigDict | Mapping[str, Any] | str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    *,
    train: Any = None,
    test: Any = None,
) -> dict[str, Any]:
    """Run every session of `config`, or whatever is left of them, and return `results.json`.

    Args:
        config: a config, the `config` of a run.json, or what `--config` takes, such as
            `"demo:method=prototype"`.
        workdir: the run folder, local or `gs://`. The default is a named folder under `runs/`.
        train: in place of the config's data, `(images, labels)` or a sequence of `(image, label)`.
        test: the same. Without it, a part of `train` is held out.
    """
    settings = Settings.of(read_config(config) if isinstance(config, str | os.PathLike) else config)
    if train is not None:
        given = {
            "name": "python",
            "path": None,
            "train_path": None,
            "test_path": None,
            "configured": FromPython.of(train, test),
        }
        settings = settings.model_copy(update={"data": settings.data.model_copy(update=given)})
    elif test is not None:
        raise UserError("test needs train too.")
    return run_in(RunFolder(workdir) if workdir else default_folder(settings), settings, LastUsed())


def run_in(folder: RunFolder, settings: Settings, reused: LastUsed) -> dict[str, Any]:
    if not devices.is_primary():
        console.mute()
    if folder.holds_run:
        provenance.check(folder.read_manifest(), folder)
    if kept := kept_defaults(settings, folder):
        console.warn(f"{folder} keeps the defaults that its base session began with: {kept}.")
    settings = as_recorded(settings, folder)
    check_folder(folder, settings)
    tracking.check(settings.wandb)
    if results := _finished_without_data(folder, settings):
        return results
    recorded = folder.read_manifest() if folder.holds_run else None
    plan = plan_of(settings, recorded, reused)
    settings.chosen_head.check_room(plan.classes)
    check_folder(folder, settings, plan)
    console.say(f"{plan.describe()}\nRunning on {devices.describe()}, in {folder}")

    newest = folder.newest_session() if folder.holds_run else None
    results = folder.read_results() if newest else None
    if newest and results and newest[0] + 1 == len(results["sessions"]) == len(plan.tasks):
        console.say("This run is finished.")
        return results

    # Everything that can fail on bad input does so before the folder is touched.
    paths.check_writable(folder.path)
    if not (recorded or settings.data.name in BENCHMARKS or settings.data.name == "digits"):
        reused.get(
            "copies", (settings.data, settings.protocol.validation), lambda: _warn_of_copies(plan)
        )
    if recorded and newest:
        origin = origins.resumed(settings, recorded, newest[1])
    elif recorded:
        origin = origins.begun(settings, recorded, plan, reused)
    else:
        origin = origins.fresh(settings, plan, reused)
    settings = origin.settings
    alike = Embedder.key(settings, origin.architecture)
    model = reused.get("model", alike, lambda: Model(settings, origin.architecture)).with_settings(
        settings
    )
    model.outline.check()
    needs_base_images = origin.work is Work.TRAIN
    devices.check_batch_sizes(settings.batch_sizes(base_session=needs_base_images))
    check_accumulation(settings.train.batch_size, settings.train.accumulation)
    tasks = [
        replace(task, train=model.loader.preload(task.train, model.cache))
        if index or needs_base_images or model.method.needs_old_data
        else task
        for index, task in enumerate(plan.tasks)
    ]
    manifest = recorded or _manifest(plan, origin, reused)
    if manifest.config["train"].get("accumulation", 1) != (parts := settings.train.accumulation):
        config = manifest.config | {"train": manifest.config["train"] | {"accumulation": parts}}
        manifest = manifest.model_copy(update={"config": config})
    tests = alike, [(task.class_names, task.test.ids.tolist()) for task in tasks]
    evaluator = reused.get("evaluator", tests, lambda: Evaluator(model, tasks)).with_model(model)
    experiment = Experiment(model, tasks, evaluator, RunWriter(folder), manifest)

    def inspect() -> None:
        check_folder(folder, settings, plan)
        if not folder.holds_run or (recorded and manifest is not recorded):
            folder.write_manifest(manifest)

    saved, tested = newest[0] if newest else -1, results["sessions"] if results else []
    # This also holds the first write back until every host has read the folder.
    experiment.writer.check_same_everywhere(saved, len(tested))
    with experiment.writer.claimed(inspect, settings):
        return experiment.finish(origin, saved, tested)


def _warn_of_copies(plan: Plan) -> None:
    if found := inspection.copies(*inspection.suspects(*used_images(plan))):
        console.warn(inspection.describe_copies(found))


def _manifest(plan: Plan, origin: origins.Origin, reused: LastUsed) -> Manifest:
    return Manifest(
        config=origin.settings.to_json(),
        code=provenance.library_code(),
        devices=devices.describe(),
        architecture=origin.architecture,
        weights_commit=origin.weights_commit,
        plugins=provenance.code_hashes(origin.settings.to_json(), origin.architecture),
        shots=plan.shots,
        split_hash=fingerprint(plan.tasks),
        base_hash=fingerprint(plan.tasks[:1]),
        base_pixel_hash=origins.base_pixel_hash(origin.settings, plan, reused),
        sample_colours=sample_colours(plan.tasks[0].train),
        base_config=origin.base_config,
        sessions=tuple(
            SessionRecord(
                class_names=task.class_names,
                shots=tuple(task.train.ids) if index else (),
                counts=tuple(map(len, task.train.positions_by_class().values())),
            )
            for index, task in enumerate(plan.tasks)
        ),
    )


def _finished_without_data(folder: RunFolder, settings: Settings) -> Tree | None:
    """A finished run's results, if its data has gone and so cannot be compared."""
    if not folder.holds_run or settings.data.generated or settings.data.location.exists():
        return None
    manifest, results = folder.read_manifest(), folder.read_results()
    same_path = manifest.config["data"]["path"] == settings.data.path
    return (
        results
        if same_path and results and len(results["sessions"]) == len(manifest.sessions)
        else None
    )
