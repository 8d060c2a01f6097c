"""From a config to its results."""

import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.core import console, paths
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.errors import UserError
from fscil_jax.data.sources.opening import FromPython
from fscil_jax.experiment import tracking
from fscil_jax.experiment.identity import folder_for, stored_settings
from fscil_jax.experiment.initialisation import Work
from fscil_jax.experiment.resolving import Resolved, resolve
from fscil_jax.experiment.sessions import Experiment
from fscil_jax.learner import naming
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices
from fscil_jax.training.memory import check_accumulation


def run(
    config: ConfigDict | Mapping[str, Any] | str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    *,
    train: Any = None,
    test: Any = None,
) -> dict[str, Any]:
    """Run every session of `config`, or whatever is left of them.

    Importing the library leaves JAX and the allocator as they are, so this does not get the
    command's CPU tuning. Large images are decoded in spawned processes, so call it under `if
    __name__ == "__main__":`.

    Args:
        config: A `ConfigDict`, a plain dict, or the text or path that `--config` takes, such as
            `"demo:method=prototype"`.
        workdir: The run folder, local or `gs://`. The default is a named folder under `runs/`.
        train: Images in memory, in place of the config's data: `(images, labels)`, or a sequence of
            `(image, label)`.
        test: The test images, in the same form. Without them, a part of `train` is held out.

    Returns:
        The contents of `results.json`.

    Raises:
        UserError: The config or the data is wrong, or the folder holds another run.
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
    return run_in(folder_for(settings, workdir), settings, LastUsed())


def run_in(folder: RunFolder, request: Settings, reused: LastUsed) -> dict[str, Any]:
    """Resolve the config, check all that can fail, and only then write to the folder."""
    if not devices.is_primary():
        console.mute()
    results = folder.finished_results()
    if results and _data_has_gone(request, folder):
        stored_settings(request, folder, folder.read_manifest())
        return results
    resolved = resolve(request, folder, reused)
    console.say(f"{resolved.plan.describe()}\nRunning on {devices.describe()}, in {folder}")
    if results and resolved.saved + 1 == len(resolved.plan.tasks):
        console.say("This run is finished.")
        return results
    check(resolved, folder)
    return Experiment(resolved, folder, reused).run()


def check(resolved: Resolved, folder: RunFolder) -> None:
    """What can be refused without opening an image."""
    settings = resolved.settings
    paths.check_writable(folder.path)
    tracking.check(settings.wandb)
    settings.chosen_head.check_room(resolved.plan.classes)
    architecture, origin = resolved.initial.architecture, resolved.stored or resolved.initial
    naming.check_run(settings, architecture, resolved.plan.tasks)
    naming.check_weights(settings, architecture, origin.weights_hash)
    devices.check_batch_sizes(
        settings.batch_sizes(base_session=resolved.initial.work is Work.TRAIN)
    )
    check_accumulation(settings.train.batch_size, settings.train.accumulation)


def _data_has_gone(request: Settings, folder: RunFolder) -> bool:
    """From where the run had it. A finished run then has nothing to be compared with."""
    data = request.data
    same_path = folder.read_manifest().config["data"]["path"] == data.path
    return same_path and not (data.generated or data.location.exists())
