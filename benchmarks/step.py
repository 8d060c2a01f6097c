"""The whole training step of each recipe, beside our PyTorch baseline in its three forms.

Compiled PyTorch is the peer to beat. On a CPU it takes minutes to compile; `--peer tuned` does not.
"""

import argparse
import time
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from benchmarks.measuring import isolated, milliseconds, peak_megabytes, print_header, print_row

RECIPES = {  # With the batch size used on a CPU. Accelerators get the recipe's own.
    "cifar:backbone=resnet20": 128,
    "cifar:backbone=resnet18": 32,
    "cifar:backbone=resnet12": 8,
    "mini:backbone=resnet12": 8,
    "mini:backbone=resnet18": 16,
    "cub:backbone=resnet18": 16,
    "cub:backbone=swin_tiny": 8,
}
PEERS = ("compiled", "tuned", "reference")

Reading = dict[str, Any]


def base_session(settings: Any, images: int) -> tuple[Any, Any, Any]:
    """The model, its first parameters and its base session, on so many stand-in images."""
    from benchmarks import stand_ins
    from fscil_jax.experiment import initialisation
    from fscil_jax.learner import learning
    from fscil_jax.learner.model import Model

    initial, classes = initialisation.untrained(settings), settings.protocol.base_classes
    model = Model(initial.settings, initial.architecture)
    examples = stand_ins.examples(max(images, classes), classes, settings.view.size)
    session = learning.make_session(
        model, [stand_ins.names(classes)], model.loader.preload(examples, model.cache)
    )
    return model, learning.begin(model, initial.params or model.random_params(), session), session


def base_trainer(recipe: str, batch: int, steps: int, **fields: Any) -> tuple[Any, Any, Any]:
    """The model, its parameters and the trainer of its first stage."""
    from fscil_jax.config import read_config
    from fscil_jax.config.settings import Settings
    from fscil_jax.learner import learning

    # A low rate, because the same few images are seen again and again.
    train = {"batch_size": batch, "learning_rate": 1e-3} | fields
    settings = Settings.of(read_config(recipe, {f"train.{k}": v for k, v in train.items()}))
    model, params, session = base_session(settings, steps * batch)
    stage = model.method.stages(params, session)[0]
    return model, params, learning.make_trainer(model, params, stage)


def time_ours(recipe: str, cpu_batch: int) -> Reading:
    import jax

    from fscil_jax.scores.composition import cheaper_contraction
    from fscil_jax.training import devices

    devices.use_cpu_cores(cpu_batch)
    batch, steps = (128, 300) if devices.accelerated() else (cpu_batch, 3)
    model, params, trainer = base_trainer(recipe, batch, steps)
    settings, classes = model.settings, model.settings.protocol.base_classes
    step, state, frozen = trainer.start(params)
    state, frozen = devices.replicate((state, frozen))
    batches = trainer.groups(range(steps + trainer.steps_together))
    first, together = next(batches)

    def one_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(step(state, frozen, first))

    alone, began = milliseconds(one_step, seconds=4) / together, time.perf_counter()
    for inputs, _ in batches:
        state, _ = step(state, frozen, inputs)
        if not devices.accelerated():  # As the trainer does.
            jax.block_until_ready(state)
    jax.block_until_ready(state)
    on_device = jax.local_devices()[0].memory_stats()
    shape = model.feature_shape
    with jax.default_matmul_precision("default" if devices.accelerated() else "highest"):
        contraction = cheaper_contraction((batch, *shape), (classes, *shape))  # As in the step.
    return {
        "devices": devices.describe(),
        "ms": alone,
        "with_input": 1000 * (time.perf_counter() - began) / steps,
        "mb": on_device["peak_bytes_in_use"] / 2**20 if on_device else peak_megabytes(),
        "job": {
            "architecture": model.architecture,
            "comp": model.method.model_dump(),
            "contraction": contraction,
            "feature_shape": shape,
            "classes": classes,
            "batch": batch,
            "size": settings.view.size,
        },
    }


def time_torch(job: Reading, peer: str) -> Reading:
    import torch

    from benchmarks import torch_baseline

    ms = milliseconds(torch_baseline.make_step(job, peer), seconds=4)
    if torch.cuda.is_available():
        return {"ms": ms, "mb": torch.cuda.max_memory_allocated() / 2**20}
    return {"ms": ms, "mb": peak_megabytes()}


def compare(recipes: Sequence[str], peers: Sequence[str] = PEERS) -> None:
    print("Times are in ms and memory in MB. A ratio above 1 means that ours is faster.\n")
    theirs = (name for peer in peers for name in (f"PyTorch, {peer}", "Its memory"))
    print_header("Recipe", "Devices", "Batch", "Step", "With input", "Memory", *theirs)
    for recipe in recipes:
        ours = isolated(time_ours, recipe, RECIPES[recipe])
        row = [f"`{recipe}`", ours["devices"], ours["job"]["batch"]]
        row += [ours["ms"], ours["with_input"], ours["mb"]]
        for peer in peers:
            found = isolated(time_torch, ours["job"], peer, stock_allocator=peer == "reference")
            ratio = found["ms"] / ours["ms"]
            row += [f"{found['ms']:,.2f} ({ratio:.2f}x)", found["mb"]]
        print_row(row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="default: all")
    parser.add_argument("--peer", action="append", choices=PEERS, help="default: all")
    options = parser.parse_args()
    installed = PEERS if find_spec("torch") else ()
    compare(options.recipe or list(RECIPES), options.peer or installed)
