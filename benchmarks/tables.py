"""How long `fscil table` and `fscil plot` take on a large sweep, imports included.

    python -m benchmarks.tables [--cells 1000]

The cells are copies of one run's JSON files, with CIFAR-100's numbers of classes, sessions and
shots. Their accuracies are random.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import print_header, print_row
from fscil_jax.scores import metrics
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.storage.schemas import SessionRecord, assemble_results

_CLASS_COUNTS = 60, *[5] * 8


def write_sweep(root: Path, rows: int, seeds: int) -> None:
    original, rng = RunFolder("zoo:demo-comp").read_manifest(), np.random.default_rng(0)
    sessions, figures = [], list[metrics.Figures]()
    for session, count in enumerate(_CLASS_COUNTS):
        names = tuple(f"class {session}.{number}" for number in range(count))
        shots = tuple(f"train/{name}/{shot}.png" for name in names for shot in range(5) if session)
        sessions.append(SessionRecord(class_names=names, shots=shots))
        labels = np.arange(sum(_CLASS_COUNTS[: session + 1])).repeat(100)
        choices = np.where(rng.random((len(labels), 2)) < 0.6, labels[:, None], 0)
        found = metrics.session_figures(choices, labels, _CLASS_COUNTS[: session + 1])
        figures.append(found | {"scores": dict.fromkeys(("composition", "pooled"), found)})
    for row, seed in np.ndindex(rows, seeds):
        fields = {"seed": seed, "comp": original.config["comp"] | {"power": (row + 1) / rows}}
        changes = {"config": original.config | fields, "sessions": tuple(sessions)}
        manifest = original.model_copy(update=changes | {"split_hash": str(seed)})
        own = [each | {"accuracy": each["accuracy"] + rng.normal()} for each in figures]
        (folder := RunFolder(root / f"row={row},seed={seed}")).create()
        folder.write_manifest(manifest)
        folder.write_results(assemble_results(manifest, "composition", own))


def seconds(*arguments: str) -> tuple[float, float]:
    """Those of a command on the clock, and on the processor."""
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "fscil_jax", *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, sum(after[:2]) - sum(before[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1000)
    cells = parser.parse_args().cells
    print_header("Command", "Rows", "Seeds", "Wall (s)", "CPU (s)")
    for rows in (min(10, cells), cells):
        with tempfile.TemporaryDirectory() as scratch:
            write_sweep(sweep := Path(scratch) / "sweep", rows, cells // rows)
            for name, flag in (("table", "--latex"), ("plot", f"--out={scratch}/curves.pdf")):
                print_row([name, rows, cells // rows, *seconds(name, str(sweep), flag)])


if __name__ == "__main__":
    main()
