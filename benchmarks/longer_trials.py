"""Whether more training closes the gap to prototypes, for methods that trail them at equal time.

    python -m benchmarks.longer_trials [FIELD=VALUE ...] [--only=ROW,ROW] [--times N ...]

Prototypes and each method train for multiples of their epochs in `benchmarks.equal_time`. To afford
that, the images are half as wide and there are a third as many classes.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import parse_fields
from benchmarks.equal_time import CONFIG, DRAWS, Board, row_names
from benchmarks.measuring import plus_minus, print_header, print_row
from fscil_jax.analysis.sweeps.sweeping import mean_and_interval
from fscil_jax.training import devices

CUT = {"view.size": 16, "protocol.base_classes": 20, "protocol.sessions": 3}
# The last multiple of a method with costly steps gives it about the epochs of prototypes' first.
MULTIPLES = {
    "prototype": (1, 3),
    "closer": (1, 3),
    "savc": (1, 3, 6),
    "alice": (1, 3, 9),
    "nc_fscil": (1, 3),
    "fact": (1,),
}


def print_table(board: Board, multiples: Mapping[str, Sequence[int]], draws: int) -> None:
    rows = []
    for name, own in multiples.items():
        for times in own:
            longer = replace(board, times=times, folder=board.folder / f"times-{times}")
            first, last = longer.official(name)["first_accuracy"], longer.over_draws(name, draws)
            spread = plus_minus(*mean_and_interval(last["accuracy"]))
            rows.append([f"`{name}`", times, longer.epochs(name), f"{first:.2f}", spread])
    print_header("Method", "Multiple", "Epochs", "First", f"Last, {draws} draws")
    for row in rows:
        print_row(row)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--only", type=row_names, default=list(MULTIPLES))
    parser.add_argument("--times", type=int, nargs="+")
    options = parser.parse_args()
    devices.use_cpu_cores(32)
    board = Board(CONFIG, CUT | parse_fields(options.fields), Path("runs/longer-trials"))
    multiples = {name: options.times or MULTIPLES.get(name, (1, 3)) for name in options.only}
    print_table(board, multiples, DRAWS)


if __name__ == "__main__":
    main()
