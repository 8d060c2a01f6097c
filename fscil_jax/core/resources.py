"""Shipped files. Those at the top of a checkout are inside the package in a wheel."""

import csv
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent

CONFIGS = _ROOT / "configs"
RESULTS = _ROOT / "results"
THIRD_PARTY = _ROOT / "third_party"
ZOO = _PACKAGE / "zoo"


def read_table(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def published_figures() -> dict[str, dict[str, str]]:
    """Other people's rows by `data/backbone/method`, each with its `first` and `last` accuracy."""
    rows = read_table(THIRD_PARTY / "published.csv")
    for row in rows:
        if curve := row["accuracy_by_session"].split():
            row |= {"first": curve[0], "last": curve[-1]}
    return {"{data}/{backbone}/{method}".format(**row): row for row in rows}
