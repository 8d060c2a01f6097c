"""Whether Feature Space Composition beats SDC, and whether either beats the frozen space.

    python -m benchmarks.fsc_spaces [FIELD=VALUE ...] [--config=cifar_cpu] [--draws=3]

All runs of a protocol share one base session. On validation classes, the sessions' rate is crossed
with LwF's weight. Only then does it test, on the same draws of the shots: the best setting for
each method, and the middle rate without LwF. Finished runs are not repeated, so it resumes.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fscil_jax
from benchmarks.bench import Fields, parse_fields
from benchmarks.measuring import print_header, print_row
from fscil_jax.analysis.sweeps.sweeping import mean_and_interval
from fscil_jax.config import read_config
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.training import devices

RATES, WEIGHTS = (1e-5, 1e-4, 1e-3), (0.0, 0.03, 1.0)
SPACES = {"Frozen": "base", "SDC": "lifelong", "FSC": "composite"}  # One run scores all three.
# Hard mining at no margin is minimised by an embedding that maps every image to one point.
TRIPLETS = {"fsc.margin": 0.2, "fsc.mining": "all"}


class Setting(NamedTuple):
    rate: float
    weight: float


class Outcome(NamedTuple):
    """Each space's last accuracy, and how far apart the two put the newest classes' centres."""

    accuracy: dict[str, float]
    moved: float


@dataclass(frozen=True)
class Comparison:
    config: str
    fields: Fields
    folder: Path

    def run(self, setting: Setting, *, validation: bool, draw: int = 0) -> Outcome:
        root = self.folder / ("validation" if validation else "test")
        common = TRIPLETS | self.fields | {"protocol.validation": validation}
        config, folder = f"{self.config}:method=fsc", root / "{:g},{:g},{}".format(*setting, draw)
        fscil_jax.run(read_config(config, common | {"fsc.session_epochs": 0}), root / "base")
        own = {
            "init_from": str(root / "base"),
            "protocol.seed": draw,
            "fsc.session_rate": setting.rate,
            "fsc.session_weight": setting.weight,
        }
        *earlier, last = fscil_jax.run(read_config(config, common | own), folder)["sessions"]
        stored = RunFolder(folder)
        branch = stored.load_session(len(earlier))["method"]
        newest = len(stored.read_manifest().sessions[-1].class_names)
        moved = np.linalg.norm((branch["centres"] - branch["base_centres"])[-newest:], axis=1)
        accuracy = {space: last["scores"][score]["accuracy"] for space, score in SPACES.items()}
        return Outcome(accuracy, float(moved.mean()))

    def choose(self, rates: Sequence[float], weights: Sequence[float]) -> dict[str, Setting]:
        grid = [Setting(*pair) for pair in product(rates, weights)]
        trials = {setting: self.run(setting, validation=True) for setting in grid}
        print_header("Rate, on validation", "LwF's weight", *SPACES, "Moved")
        for setting, (accuracy, moved) in trials.items():
            print_row([*map(str, setting), *accuracy.values(), f"{moved:.3f}"])
        chosen = {}
        for method in ("SDC", "FSC"):
            best = grid[int(np.argmax([trials[setting].accuracy[method] for setting in grid]))]
            chosen[f"best for {method}"] = best
            if best.rate in (min(rates), max(rates)) or best.weight == max(weights):
                print(f"{method}'s best lies at the grid's edge. Widen --rates or --weights.")
        return chosen | {"without LwF": Setting(sorted(rates)[len(rates) // 2], 0.0)}

    def test(self, chosen: dict[str, Setting], draws: int) -> None:
        def spread(values: Sequence[float]) -> str:
            mean, interval = mean_and_interval(values)
            return f"{mean:.2f}" + ("" if interval is None else f" ± {interval:.2f}")

        outcomes = {
            name: [self.run(setting, validation=False, draw=draw) for draw in range(draws)]
            for name, setting in chosen.items()
        }
        gains = ("FSC", "SDC"), ("FSC", "Frozen"), ("SDC", "Frozen")
        differences = map(" less ".join, gains)
        print_header("Tested", "Rate", "LwF's weight", *SPACES, *differences, "Moved")
        for name, runs in outcomes.items():
            cells = [spread([run.accuracy[space] for run in runs]) for space in SPACES]
            cells += [spread([run.accuracy[a] - run.accuracy[b] for run in runs]) for a, b in gains]
            moved = np.mean([run.moved for run in runs])
            print_row([name, *map(str, chosen[name]), *cells, f"{moved:.3f}"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--config", default="cifar_cpu", help="a config's name, without keys")
    parser.add_argument("--workdir", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    parser.add_argument("--weights", type=float, nargs="+", default=WEIGHTS)
    parser.add_argument("--validation-only", action="store_true", help="read no test image")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    folder = options.workdir or Path(f"runs/{Path(options.config).stem}-fsc-spaces")
    comparison = Comparison(options.config, parse_fields(options.fields), folder)
    chosen = comparison.choose(options.rates, options.weights)
    if not options.validation_only:
        print()
        comparison.test(chosen, options.draws)


if __name__ == "__main__":
    main()
