"""What each base session on the leaderboard costs: its step, times its number of steps."""

from benchmarks.leaderboard import BASES
from benchmarks.measuring import isolated, print_header, print_row
from benchmarks.step import time_ours
from fscil_jax.config import read_config

METHODS = ("comp", "comp_plus", "clom", "nc_fscil", "closer")


def main() -> None:
    print_header("Method", "Epochs", "Step (ms)", "Time, against `comp`'s")
    costs = []
    for method in METHODS:
        base = BASES[method]
        train = read_config(base.config, base.fields).train
        step = isolated(time_ours, base.config, train.batch_size)["ms"]
        costs.append(train.epochs * step)
        print_row([f"`{method}`", train.epochs, step, f"{costs[-1] / costs[0]:.2f}"])


if __name__ == "__main__":
    main()
