"""Feature Space Composition against its baselines, all from one softmax base session.

    python -m benchmarks.fsc_study tune [FIELD=VALUE ...]   four trials a method, on validation
    python -m benchmarks.fsc_study test [FIELD=VALUE ...]   the defaults, once, on the test set

Finished runs are not repeated, so the command resumes.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fscil_jax
from benchmarks.measuring import print_header, print_row
from fscil_jax.config import read_config
from fscil_jax.training import devices

Fields = dict[str, Any]

TRIALS: dict[str, list[Fields]] = {
    "finetune": [{"session_rate": rate} for rate in (1e-4, 3e-4, 1e-3, 3e-3)],
    "joint": [{"session_rate": rate} for rate in (3e-3, 1e-2, 3e-2, 1e-1)],
    **{
        method: [{"session_rate": rate, "session_weight": w} for rate in rates for w in weights]
        for method, rates, weights in (
            ("icarl", (1e-3, 1e-2), (0.3, 3)),
            ("eeil", (1e-3, 1e-2), (0.3, 3)),
            ("lucir", (1e-3, 1e-2), (0.3, 3)),
            ("topic", (1e-3, 1e-2), (1, 10)),
        )
    },
    "fsc": [  # SDC is its lifelong space, and takes the same settings.
        {"margin": margin, "mining": mining, "base_rate": rate, "session_rate": rate}
        for margin, mining in ((0, "hard"), (0.2, "all"))
        for rate in (1e-5, 1e-4)
    ],
}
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
        for method, trials in TRIALS.items():
            for number, trial in enumerate(trials):
                # A first trial's memory serves the others.
                source = f"{method}-0" if number and method != "fsc" else "base"
                fields = {f"{method}.{name}": value for name, value in trial.items()}
                summary = self.run(f"{method}-{number}", method, source, fields)["summary"]
                figures = [summary[k] for k in ("first_accuracy", "last_accuracy", "harmonic_mean")]
                settings = ", ".join(f"{name}={value}" for name, value in trial.items())
                print_row([method, settings, *figures, sum(figures[1:])])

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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("phase", choices=("tune", "test"))
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--config", default="cifar_cpu")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    fields: Fields = dict(pair.split("=", 1) for pair in options.fields)
    fields["protocol.validation"] = options.phase == "tune"
    study = Study(options.config, fields, Path(f"runs/{options.config}-fsc-{options.phase}"))
    study.run("base", "finetune", None, {"finetune.session_epochs": 0})
    getattr(study, options.phase)()


if __name__ == "__main__":
    main()
