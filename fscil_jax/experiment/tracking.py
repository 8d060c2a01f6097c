"""The same scalars as TensorBoard's, sent to Weights & Biases if the config names a project."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec

from fscil_jax.config.settings import Settings, Wandb
from fscil_jax.core import machine
from fscil_jax.core.errors import UserError
from fscil_jax.storage.run_folder import RunFolder

Log = Callable[[str, int, Mapping[str, float]], None]


def check(chosen: Wandb) -> None:
    if chosen.project and not find_spec("wandb"):
        raise UserError("wandb.project needs Weights & Biases. Install it: pip install wandb")


@contextmanager
def wandb_log(settings: Settings, folder: RunFolder) -> Iterator[Log]:
    import wandb

    # The same at each resuming, and new if the folder is removed and made again.
    manifest = folder.path / "run.json"
    identity = hashlib.sha256(f"{manifest} {manifest.stat().mtime}".encode()).hexdigest()[:16]
    machine.cache_folder().mkdir(parents=True, exist_ok=True)
    try:
        run = wandb.init(
            project=settings.wandb.project,
            entity=settings.wandb.entity,
            name=folder.path.name,
            id=identity,
            resume="allow",
            config=settings.to_json(),
            dir=os.environ.get("WANDB_DIR") or machine.cache_folder(),
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases refused the run: {error}") from error
    groups: set[str] = set()

    def log(group: str, step: int, scalars: Mapping[str, float]) -> None:
        if group not in groups:  # Each stage counts its own steps.
            run.define_metric(f"{group}/*", step_metric=f"{group}/step")
            groups.add(group)
        run.log({f"{group}/{name}": value for name, value in {**scalars, "step": step}.items()})

    with run:
        yield log
