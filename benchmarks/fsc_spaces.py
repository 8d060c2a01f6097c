"""Whether Feature Space Composition beats SDC, and whether either beats the frozen space.

    python -m benchmarks.fsc_spaces tune|test [FIELD=VALUE ...] [--config=cifar_cpu] [--draws=3]

`tune` crosses the sessions' rate with LwF's weight on one draw of validation classes, and reads no
test image. `test` then takes each method's best setting, and one without LwF, through the same
draws of the shots, and through all of the novel classes' images. A protocol's draws share one base
session. Finished draws are not repeated, so the command resumes.
"""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.bench import Bench, Fields, parse_fields
from benchmarks.fsc_study import LEAST_LEARNT
from benchmarks.measuring import plus_minus, print_header, print_row
from fscil_jax.analysis.sweeps.grids import read_settings
from fscil_jax.analysis.sweeps.sweeping import mean_and_interval
from fscil_jax.storage import files
from fscil_jax.training import devices

RATES, WEIGHTS = (1e-5, 1e-4, 1e-3), (0.0, 0.03, 1.0)
SPACES = {"Frozen": "base", "SDC": "lifelong", "FSC": "composite"}  # One run scores all three.
# Hard mining at no margin is minimised by an embedding that maps every image to one point.
COMMON = {"fsc.margin": 0.2, "fsc.mining": "all", "protocol.shots": "seeded"}
MANY_SHOTS = {"protocol.shot": "all", "fsc.session_epochs": 2}


class Setting(NamedTuple):
    rate: float
    weight: float


WITHOUT_LWF = Setting(1e-4, 0.0)


class Outcome(NamedTuple):
    """Each space's last session, and how far apart the two put the newest classes' centres."""

    spaces: dict[str, Fields]
    moved: float

    def accuracy(self, space: str) -> float:
        return self.spaces[space]["accuracy"]

    def newest(self, space: str) -> float:
        return self.spaces[space]["accuracy_by_session"][-1]

    def merit(self, space: str) -> float:
        """Accuracy alone would reward learning nothing of the novel classes."""
        total = self.accuracy(space) + self.spaces[space]["harmonic_mean"]
        return total * (self.newest(space) >= LEAST_LEARNT)


class Protocol:
    """The draws of one protocol, from a base session that is trained or taken into `folder`."""

    def __init__(self, config: str, fields: Fields, folder: Path, draws: int) -> None:
        self._bench = Bench(config, fields | {"fsc.session_epochs": 0}, folder, draws)
        self._epochs = read_settings(config, fields).to_json()["fsc"]["session_epochs"]
        self._file, self._draws = folder / "outcomes.json", draws

    def outcomes(self, setting: Setting) -> list[Outcome]:
        self._bench.check_folder()
        saved = files.read_json(self._file) if self._file.exists() else {}
        own = saved.setdefault(f"{setting.rate:g},{setting.weight:g},{self._epochs}", [])
        for draw in range(len(own), self._draws):
            own.append(self._outcome(setting, draw))
            files.write_json(self._file, saved)
        return [Outcome(*each) for each in own[: self._draws]]

    def _outcome(self, setting: Setting, draw: int) -> Outcome:
        changed = {"rate": setting.rate, "weight": setting.weight, "epochs": self._epochs}
        params, figures = self._bench.last_session(
            draw, {f"fsc.session_{name}": value for name, value in changed.items()}
        )
        apart = params["method"]["centres"] - params["method"]["base_centres"]
        moved = np.linalg.norm(apart[-self._bench.newest_classes :], axis=1).mean()
        return Outcome({space: figures["scores"][n] for space, n in SPACES.items()}, float(moved))


class Comparison:
    """`tuning` has the fields that differ for the validation runs."""

    def __init__(
        self, config: str, fields: Fields, tuning: Fields, folder: Path, draws: int
    ) -> None:
        fields = COMMON | fields
        tuning = fields | {"init_from": None, "protocol.validation": True} | tuning
        many = fields | MANY_SHOTS | {"init_from": str(folder / "test")}
        self._validation = Protocol(config, tuning, folder / "validation", 1)
        self._few = Protocol(config, fields, folder / "test", draws)
        self._many = Protocol(config, many, folder / "many", 1)

    def choose(self, rates: Sequence[float], weights: Sequence[float]) -> dict[str, Setting]:
        grid = [Setting(*pair) for pair in product(rates, weights)]
        trials = {setting: self._validation.outcomes(setting) for setting in grid}
        print_outcomes("Validation", [("", *trial) for trial in trials.items()])

        def best(space: str) -> Setting:
            return max(grid, key=lambda each: fmean(run.merit(space) for run in trials[each]))

        return {space: best(space) for space in ("SDC", "FSC")}

    def test(self, chosen: dict[str, Setting]) -> None:
        settings = {f"best for {space}": setting for space, setting in chosen.items()}
        settings["without LwF"] = WITHOUT_LWF
        for title, protocol in (("Few shots", self._few), ("All images", self._many)):
            runs = {setting: protocol.outcomes(setting) for setting in settings.values()}
            print_outcomes(title, [(name, each, runs[each]) for name, each in settings.items()])
            best = {space: runs[chosen.get(space, chosen["FSC"])] for space in SPACES}
            for ahead, behind in (("FSC", "SDC"), ("FSC", "Frozen"), ("SDC", "Frozen")):
                pairs = zip(best[ahead], best[behind], strict=True)
                gains = [a.accuracy(ahead) - b.accuracy(behind) for a, b in pairs]
                print(f"{ahead} less {behind}, each at its best setting: {_spread(gains)}")


def print_outcomes(title: str, rows: Sequence[tuple[str, Setting, list[Outcome]]]) -> None:
    newest = (f"{space}, newest classes" for space in SPACES)
    print()
    print_header(title, "Rate", "LwF's weight", *SPACES, *newest, "Moved")
    for name, setting, runs in rows:
        figures = [
            _spread([figure(run, space) for run in runs])
            for figure, space in product((Outcome.accuracy, Outcome.newest), SPACES)
        ]
        print_row([name, *map(str, setting), *figures, f"{fmean(r.moved for r in runs):.3f}"])
    print()


def _spread(values: Sequence[float]) -> str:
    return plus_minus(*mean_and_interval(values))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("phase", choices=("tune", "test"))
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--config", default="cifar_cpu", help="a config's name, without keys")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    parser.add_argument("--weights", type=float, nargs="+", default=WEIGHTS)
    parser.add_argument(
        "--validation", nargs="+", default=[], metavar="FIELD=VALUE", help="for its runs alone"
    )
    parser.add_argument("--accept-edge", action="store_true", help="test a best at the grid's edge")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    comparison = Comparison(
        f"{options.config}:method=fsc",
        parse_fields(options.fields),
        parse_fields(options.validation),
        Path(f"runs/{Path(options.config).stem}-fsc-spaces"),
        options.draws,
    )
    chosen = comparison.choose(options.rates, options.weights)
    rates, weight = (min(options.rates), max(options.rates)), max(options.weights)
    for space, best in chosen.items():
        print(f"Best for {space}: a rate of {best.rate:g}, and a weight of {best.weight:g}.")
    if not options.accept_edge and any(
        b.rate in rates or b.weight == weight for b in chosen.values()
    ):
        raise SystemExit("That is at the grid's edge. Widen --rates or --weights before testing.")
    if options.phase == "test":
        comparison.test(chosen)


if __name__ == "__main__":
    main()
