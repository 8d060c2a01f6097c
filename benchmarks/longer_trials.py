"""Whether more training closes the gap to prototypes, for methods that trail them at equal time.

    python -m benchmarks.longer_trials [FIELD=VALUE ...] [--only=ROW,ROW] [--times=1,3]

Prototypes and each method train for multiples of their epochs in `benchmarks.equal_time`. To afford
that, the images are half as wide and there are a third as many classes.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.bench import parse_fields
from benchmarks.equal_time import CONFIG, DRAWS, Board, row_names
from benchmarks.measuring import plus_minus, print_header, print_row
from fscil_jax.analysis.sweeps.sweeping import mean_and_interval
from fscil_jax.training import devices

CUT = {"view.size": 16, "protocol.base_classes": 20, "protocol.sessions": 3}
TRAILING = "savc", "alice", "closer", "nc_fscil", "fact"


def print_table(board: Board, names: Sequence[str], multiples: Sequence[int], draws: int) -> None:
    rows = []
    for times in multiples:
        longer = replace(board, times=times, folder=board.folder / f"times-{times}")
        prototypes = longer.over_draws("prototype", draws)["accuracy"]
        for name in dict.fromkeys(("prototype", *names)):
            first, last = longer.official(name)["first_accuracy"], longer.over_draws(name, draws)
            paired = last["accuracy"], np.subtract(last["accuracy"], prototypes).tolist()
            ends = (plus_minus(*mean_and_interval(values)) for values in paired)
            rows.append([f"`{name}`", times, longer.epochs(name), f"{first:.2f}", *ends])
    print_header("Method", "Time", "Epochs", "First", f"Last, {draws} draws", "Against prototypes")
    for row in rows:
        print_row(row)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--only", type=row_names, default=TRAILING)
    parser.add_argument("--times", type=lambda text: [*map(int, text.split(","))], default=[1, 3])
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    board = Board(CONFIG, CUT | parse_fields(options.fields), Path("runs/longer-trials"))
    print_table(board, options.only, options.times, DRAWS)


if __name__ == "__main__":
    main()
