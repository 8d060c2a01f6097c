"""The CPU time of each `Learner` method and of its command, on a small and a large learner.

The backbones are untrained and the images random, which changes no cost. The large learner is
`comp_plus` with 2,000 classes, on ResNet-18's 512 channels.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

import fscil_jax
from benchmarks.measuring import peak_megabytes, print_header, print_row
from fscil_jax.config import read_config
from fscil_jax.storage.schemas import SessionRecord

SIZES = {"small": ("resnet20", 10), "large": ("resnet18", 2000)}
_ENROLLED = 10
_RNG = np.random.default_rng(0)


def images(count: int) -> np.ndarray:
    return _RNG.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def cpu_milliseconds(call: Callable[[], object]) -> float:
    began = time.process_time()
    call()
    return 1000 * (time.process_time() - began)


def save_learner(folder: Path, backbone: str, classes: int) -> None:
    """Ten classes are enrolled, and the others are copies of them."""
    fields = {"view.size": 32, "train.epochs": 0, "data.calibration_images": 0}
    fields |= {"protocol.base_classes": _ENROLLED, "protocol.sessions": 0}
    config = read_config(f"demo:method=prototype,head=comp_plus,backbone={backbone}", fields)
    train, test = ((images(n * _ENROLLED), np.arange(n * _ENROLLED) // n) for n in (4, 1))
    fscil_jax.run(config, folder / "run", train=train, test=test)
    learner: Any = fscil_jax.load(folder / "run")
    head, names = learner.params["head"], tuple(map(str, range(classes)))
    head = head | {k: v[np.arange(classes) % _ENROLLED] for k, v in head.items() if k != "space"}
    record = SessionRecord(class_names=names, counts=(4,) * classes)
    learner._with(learner.params | {"head": head}, (record,)).save(folder / "learner")


def time_methods(folder: Path, additions: int) -> None:
    """A first call also compiles whatever the calls above it have not."""
    learner, one, many = fscil_jax.load(folder / "learner"), images(1), images(64)
    held_out = {name: images(5) for name in learner.class_names[:_ENROLLED]}
    few = learner.remove_classes(learner.class_names[_ENROLLED:])
    fresh = (folder / f"out {number}" for number in range(4))
    calls: dict[str, Callable[[], object]] = {
        "load": partial(fscil_jax.load, folder / "learner"),
        "embed, 1 image": partial(learner.embed, one),
        "predict, 1 image": partial(learner.predict, one),
        "predict, 64 images": partial(learner.predict, many),
        "explain": partial(learner.explain, one[0]),
        "add_classes, 5 images": partial(learner.add_classes, {"new": images(5)}),
        "add_shots, 5 images": partial(learner.add_shots, {"1": images(5)}),
        "remove_classes": partial(learner.remove_classes, "1"),
        "calibrate, 50 images of 10 classes": partial(few.calibrate, held_out),
        "save": lambda: learner.save(next(fresh)),
        "export": lambda: learner.export(f"{next(fresh)}.jaxexport"),
    }
    print_header("Method", "First call (ms)", "Second (ms)", "Peak memory so far (MB)")
    for name, call in calls.items():
        print_row([name, cpu_milliseconds(call), cpu_milliseconds(call), peak_megabytes()])
    for number in range(1, additions + 1):
        shots, began = {f"new {number}": images(5)}, time.process_time()
        learner = learner.add_classes(shots)
        if number in (2, additions):
            spent = 1000 * (time.process_time() - began)
            print_row([f"add_classes, call {number} in a row", "", spent, peak_megabytes()])


def time_commands(folder: Path) -> None:
    for name, count in (("new", 5), ("held/0", 25), ("held/1", 25)):
        (folder / name).mkdir(parents=True)
        for number, pixels in enumerate(images(count)):
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    learner = fscil_jax.load(folder / "learner")
    learner.remove_classes(learner.class_names[2:]).save(folder / "pair")
    print_header("Command", "CPU seconds")
    for command in (
        "predict learner new/0.png",
        "embed learner new/0.png --out features.npy",
        "explain learner new/0.png",
        "add learner new --out added",
        "remove learner 1 --out removed",
        "calibrate pair held --out calibrated",
        "export learner --out model.jaxexport",
    ):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        arguments = [sys.executable, "-m", "fscil_jax", *command.split()]
        subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
        spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print_row([f"`fscil {command}`", spent])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", action="append", choices=SIZES, help="default: both")
    parser.add_argument("--only", choices=("methods", "commands"), help="default: both")
    parser.add_argument("--additions", type=int, default=200, help="calls of add_classes in a row")
    options = parser.parse_args()
    for size in options.size or SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            save_learner(Path(scratch), *SIZES[size])
            jax.clear_caches()
            print(f"\nThe {size} learner\n")
            if options.only != "commands":
                time_methods(Path(scratch), options.additions)
            if options.only != "methods":
                time_commands(Path(scratch))
