"""Feature Space Composition against its baselines, all from one softmax base session.

    python -m benchmarks.fsc_study tune [FIELD=VALUE ...]   a few trials a method, on validation
    python -m benchmarks.fsc_study test [FIELD=VALUE ...]   the defaults, once, on the test set

Finished runs are not repeated, so the command resumes.
"""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import fscil_jax
from benchmarks.bench import Fields, parse_fields
from benchmarks.measuring import print_header, print_row
from fscil_jax.config import read_config
from fscil_jax.methods.lifelong.embedding import WEIGHTS
from fscil_jax.training import devices

TRIALS: dict[str, list[Fields]] = {
    "finetune": [{"session_rate": rate} for rate in (1e-3, 3e-3, 1e-2, 3e-2)],
    "joint": [{"session_rate": rate} for rate in (3e-3, 1e-2, 3e-2, 1e-1)],
    **{
        method: [{"session_rate": rate, "session_weight": w} for rate in rates for w in weights]
        for method, rates, weights in (
            ("icarl", (1e-3, 1e-2), (0.3, 3)),
            ("eeil", (1e-3, 1e-2), (0.3, 3)),
            ("lucir", (1e-3, 1e-2), (0.3, 3)),
            ("topic", (1e-3, 3e-3), (10, 100, 1000)),
        )
    },
    "fsc": [
        {"margin": margin, "mining": mining, "base_rate": rate, "session_rate": rate}
        for margin, mining in ((0, "hard"), (0.2, "all"))
        for rate in (1e-5, 1e-4)
    ],
}
WEIGHT_FACTORS = (0.01, 1)  # Of each regulariser's usual weight.
LEAST_LEARNT = 5  # Percent of the newest classes' images. Below it, a trial counts as 0.
SHARES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)


@dataclass(frozen=True)
class Study:
    config: str
    fields: Fields
    folder: Path

    def run(self, name: str, method: str, source: str | None, more: Fields) -> Fields:
        borrowed = {"init_from": str(self.folder / source)} if source else {}
        config = read_config(f"{self.config}:method={method}", self.fields | borrowed | more)
        return fscil_jax.run(config, self.folder / name)

    def tune(self) -> None:
        print_header("Method", "Settings", "First", "Last", "Harmonic", "Their sum")
        for method in (method for method in TRIALS if method != "fsc"):
            for number, trial in enumerate(TRIALS[method]):
                # A first trial's memory serves the others.
                source = f"{method}-0" if number else "base"
                merit(method, trial, self.trial(f"{method}-{number}", method, source, trial))
        trials = list(enumerate(TRIALS["fsc"]))
        runs = [self.trial(f"fsc-{number}", "fsc", "base", trial) for number, trial in trials]
        for number, trial in trials:  # SDC is FSC's lifelong space, and chooses on that alone.
            merit("sdc", trial, runs[number], "lifelong")
        number, best = max(trials, key=lambda pair: merit("fsc", pair[1], runs[pair[0]]))
        for name, factor in product(("lwf", "ewc", "mas"), WEIGHT_FACTORS):
            held = {"regulariser": name, "session_weight": factor * WEIGHTS[name]}
            results = self.trial(f"{name}-{factor:g}", "fsc", f"fsc-{number}", best | held)
            merit("fsc", held, results)

    def trial(self, name: str, method: str, source: str, own: Fields) -> Fields | None:
        try:
            return self.run(name, method, source, {f"{method}.{k}": v for k, v in own.items()})
        except fscil_jax.UserError as error:
            if "diverged" not in str(error):
                raise
            return None

    def test(self) -> None:
        runs = {m: self.run(m, m, "base", {"fsc.also_a": SHARES}) for m in TRIALS}
        runs["sdc"] = self.run("sdc", "sdc", "fsc", {})
        for name in ("ewc", "mas"):
            runs[f"fsc, {name}"] = self.run(name, "fsc", "fsc", {"fsc.regulariser": name})
        many = {"protocol.shot": "all", "fsc.session_epochs": 2, "fsc.incremental_pca": True}
        runs["fsc, all shots"] = self.run("many", "fsc", "fsc", many)

        print_header(
            "Method", *map(str, range(len(runs["fsc"]["sessions"]))), "Harmonic", "Forgetting"
        )
        for name, results in runs.items():
            summary, curve = results["summary"], (s["accuracy"] for s in results["sessions"])
            print_row([name, *curve, summary["harmonic_mean"], summary["forgetting"]])
        for name in (name for name in runs if name.startswith("fsc")):
            scores = runs[name]["sessions"][-1]["scores"]
            print()
            print_header("Last session", *scores)
            print_row([name, *(figures["accuracy"] for figures in scores.values())])


def merit(method: str, trial: Fields, results: Fields | None, score: str | None = None) -> float:
    """Prints a trial's row. Accuracy alone would reward learning nothing of the novel classes."""
    settings = ", ".join(f"{name}={value}" for name, value in trial.items())
    if results is None:
        print_row([method, settings, "diverged", "", "", ""])
        return 0
    first, last = (results["sessions"][session] for session in (0, -1))
    first, last = (s["scores"][score] if score else s for s in (first, last))
    learnt = last["accuracy_by_session"][-1] >= LEAST_LEARNT
    total = (last["accuracy"] + last["harmonic_mean"]) * learnt
    print_row([method, settings, first["accuracy"], last["accuracy"], last["harmonic_mean"], total])
    return total


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("phase", choices=("tune", "test"))
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--config", default="cifar_cpu")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    fields = {"protocol.shots": "seeded"} | parse_fields(options.fields)  # As in docs/results.md.
    fields["protocol.validation"] = options.phase == "tune"
    study = Study(options.config, fields, Path(f"runs/{options.config}-fsc-{options.phase}"))
    study.run(
        "base", "finetune", None, {"finetune.session_epochs": 0, "finetune.session_rate": 1e-3}
    )
    getattr(study, options.phase)()


if __name__ == "__main__":
    main()
