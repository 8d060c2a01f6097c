"""Every ResNet method on CIFAR-100, with as much training time as `cifar_cpu` gives `comp`.

    python -m benchmarks.equal_time [FIELD=VALUE ...] [--only=ROW,ROW] [--epochs]

Each row has one run with the official shots, and ten with seeded ones. None sees mirror images
when it is tested. The minutes are those of the base session that a row trains or takes.
Finished runs are not repeated, so the command resumes. With --epochs it trains nothing, and prints
the epochs that would take equal time on this machine.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fscil_jax
from benchmarks.bench import Bench, Fields, parse_fields
from benchmarks.measuring import plus_minus, print_header, print_row
from benchmarks.training_time import BASE_IMAGES, base_minutes
from fscil_jax.analysis.sweeps.sweeping import mean_and_interval
from fscil_jax.config import read_config
from fscil_jax.storage import files
from fscil_jax.training import devices

CONFIG, DRAWS = "cifar_cpu", 10

# From --epochs on two AVX2 cores. Methods with one pass a step differed only by noise.
_ONE_PASS = "comp_plus", "prototype", "finetune", "clom", "nc_fscil", "softnet"
EPOCHS = {"comp": 20, "fact": 23, "cec": 18, "closer": 8, "savc": 4, "alice": 3}
EPOCHS |= dict.fromkeys(_ONE_PASS, 26)


@dataclass(frozen=True, kw_only=True)
class Row:
    """A method, or a head on the base session of `prototype`.

    Attributes:
        base: the row whose base session it takes, if not its own.
        trials: how many of its settings we compared on the validation protocol.
        published: the last session's accuracy, on ResNet-20 unless it says otherwise.
    """

    base: str | None = None
    head: bool = False
    fields: Fields = field(default_factory=dict)
    trials: int | str = 0
    published: str = ""


def _head(**row: Any) -> Row:
    return Row(base="prototype", head=True, **row)


ROWS = {
    "comp": Row(published="51.61"),
    "comp_plus": Row(
        fields={"comp_plus.mirror": False, "comp_plus.blend": False}, trials="over 12"
    ),
    "prototype": Row(published="47.68"),
    "teen": _head(fields={"teen.session_shift": 0.1}, trials=4),
    "fecam": _head(fields={"fecam.shrinkage": 3}, trials=4),
    "ranpac": _head(fields={"ranpac.session_weight": 1000}, trials=4),
    "gkeal": _head(published="51.40"),
    "deepemd": _head(published="44.41"),
    "frn": _head(published="18.15, where DeepEMD has 24.03"),
    "clom": Row(),
    "nc_fscil": Row(fields={"nc_fscil.classes": 100}, published="56.11, ResNet-12"),
    "closer": Row(),
    "cec": Row(published="49.14"),
    "fact": Row(published="52.10"),
    "savc": Row(published="53.12"),
    "alice": Row(published="54.10, ResNet-18"),
    "softnet": Row(published="46.63, ResNet-18"),
    "finetune": Row(published="2.65"),
    "warp": Row(base="finetune", published="49.33"),
    "joint": Row(base="finetune", published="38.90"),
    "icarl": Row(base="finetune", trials=4, published="13.73"),
    "eeil": Row(base="finetune", trials=4, published="15.85"),
    "lucir": Row(base="finetune", trials="4, with linear base rows", published="13.54"),
    "topic": Row(base="finetune", trials=12, published="29.37"),
    "sdc": Row(base="finetune", trials=4),
    "fsc": Row(base="finetune", trials=10),
}


@dataclass(frozen=True)
class Board:
    """Rows train for `times` their epochs of equal time."""

    config: str
    fields: Fields
    folder: Path
    base_images: int = BASE_IMAGES
    times: int = 1

    def recipe(self, name: str) -> tuple[str, Fields]:
        row = ROWS[name]
        keys = f"method={row.base},head={name}" if row.head else f"method={name}"
        epochs = {"train.epochs": self.times * EPOCHS[row.base or name]}
        return f"{self.config}:{keys}", epochs | row.fields | self.fields

    def epochs(self, name: str) -> int:
        return int(self.recipe(name)[1]["train.epochs"])

    def official(self, name: str) -> Fields:
        """The summary of its run with the official shots."""
        if base := ROWS[name].base:
            self.official(base)
        config, fields = self._on_its_base(name)
        return fscil_jax.run(read_config(config, fields), self.folder / name)["summary"]

    def over_draws(self, name: str, draws: int) -> dict[str, list[float]]:
        """The last accuracy and the harmonic mean, over seeded shots."""
        bench = Bench(*self._on_its_base(name), self.folder / name, draws)
        file = self.folder / name / "draws.json"
        last = files.read_json(file) if file.exists() else []
        for draw in range(len(last), draws):
            _, figures = bench.last_session(draw)
            last.append({key: figures[key] for key in ("accuracy", "harmonic_mean")})
            files.write_json(file, last)
        return {key: [figures[key] for figures in last[:draws]] for key in last[0]}

    def figures(self, name: str, draws: int) -> list[str]:
        try:
            summary = self.official(name)
            ends = [f"{summary[key]:.2f}" for key in ("first_accuracy", "last_accuracy")]
            drawn = self.over_draws(name, draws).values()
            return ends + [plus_minus(*mean_and_interval(values)) for values in drawn]
        except fscil_jax.UserError as error:
            if "diverged" not in str(error):
                raise
            return ["diverged", "", "", ""]

    def minutes(self, names: Sequence[str]) -> dict[str, float]:
        """Of the base sessions that these rows take."""
        bases = list(dict.fromkeys(ROWS[name].base or name for name in names))
        found = base_minutes([self.recipe(name) for name in bases], self.base_images)
        return dict(zip(bases, found, strict=True))

    def print_table(self, names: Sequence[str], draws: int) -> None:
        figures, minutes = {name: self.figures(name, draws) for name in names}, self.minutes(names)
        ours = "First", "Last", f"Last, {draws} draws", "Their harmonic mean"
        print_header("Method", "Epochs", "Minutes", "Trials", *ours, "Published")
        for name, cells in figures.items():
            row = ROWS[name]
            cost = self.epochs(name), minutes[row.base or name], row.trials
            print_row([f"`{name}`", *cost, *cells, row.published])

    def print_equal_epochs(self) -> None:
        minutes = self.minutes(list(EPOCHS))
        print_header("Method", "Epochs", "Minutes", "Epochs in `comp`'s time")
        for name, own in minutes.items():
            epochs = self.epochs(name)
            print_row([f"`{name}`", epochs, own, epochs * minutes["comp"] / own])

    def _on_its_base(self, name: str) -> tuple[str, Fields]:
        (config, fields), base = self.recipe(name), ROWS[name].base
        return config, fields | ({"init_from": str(self.folder / base)} if base else {})


def row_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in ROWS]:
        raise argparse.ArgumentTypeError(
            f"There is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}."
        )
    return text.split(",")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--only", type=row_names, default=list(ROWS))
    parser.add_argument("--epochs", action="store_true")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    fields = {"protocol.shots": "official"} | parse_fields(options.fields)
    board = Board(CONFIG, fields, Path("runs/equal-time"))
    if options.epochs:
        board.print_equal_epochs()
    else:
        board.print_table(options.only, DRAWS)


if __name__ == "__main__":
    main()
