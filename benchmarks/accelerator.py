"""Confirm speed and accuracy on a GPU. The limits suit one H100. Exits with 1 if a check fails.

pip install ".[cuda,benchmarks]" && python -m benchmarks.accelerator [--data PATH_TO_CIFAR_100]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import step
from benchmarks.measuring import isolated, print_header, print_row

PUBLISHED = {"resnet20": 51.61, "resnet12": 59.05}  # Last-session accuracy on CIFAR-100.


def platform() -> str:
    import jax

    return jax.default_backend()


def full_recipe(backbone: str, data: str | None, runs: Path) -> tuple[float, float]:
    """Seconds from the command to its table, and the last session's accuracy."""
    command = [
        sys.executable,
        "-m",
        "fscil_jax",
        "run",
        f"--config=cifar:backbone={backbone}",
        f"--workdir={runs / backbone}",
    ]
    began = time.perf_counter()
    subprocess.run(command + [f"--config.data.path={data}"] * bool(data), check=True)
    results = json.loads((runs / backbone / "results.json").read_text())
    return time.perf_counter() - began, results["summary"]["last_accuracy"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--data",
        help="CIFAR-100, if it is not in its usual place; download it first to time fairly",
    )
    data = parser.parse_args().data
    if isolated(platform) != "gpu":
        parser.error("JAX sees no GPU")
    speed_ups = step.compare(list(step.RECIPES))
    checks = [
        (f"{recipe}: {least}x {peer} PyTorch", found[peer], found[peer] >= least)
        for recipe, found in speed_ups.items()
        for peer, least in (("reference", 3), ("compiled", 1))
    ]
    Path("runs").mkdir(exist_ok=True)
    # A new folder, as a finished run would take no time.
    runs = Path(tempfile.mkdtemp(prefix="accelerator-", dir="runs"))
    for backbone, published in PUBLISHED.items():
        seconds, accuracy = full_recipe(backbone, data, runs)
        checks.append(
            (f"{backbone}: within 1.5 of {published}", accuracy, accuracy >= published - 1.5)
        )
        if backbone == "resnet20":
            checks.append(("resnet20: under 180 s", seconds, seconds < 180))
    print_header("Check", "Measured", "Outcome")
    for target, measured, met in checks:
        print_row([target, measured, "ok" if met else "FAILED"])
    return 0 if all(met for *_, met in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
