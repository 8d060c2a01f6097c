"""Rewrites the manual's tables from the CSV files in results/.

    python -m tools.tables

A page asks for a table with the lines `<!-- table: NAME -->` and `<!-- end -->`. NAME is a key
of `TABLES`, or else a group of results/accuracy.csv.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from statistics import mean

from tabulate import tabulate

from fscil_jax.core.resources import published_figures, read_table

Row = dict[str, str]

ROOT = Path(__file__).parents[1]
_MARKED = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
_HEADLINE_TIMES = ("cifar-resnet20-comp_plus", "mini-resnet12-comp")


def read(path: str) -> list[Row]:
    return read_table(ROOT / path)


def accuracies(group: str) -> list[Row]:
    return [row for row in read("results/accuracy.csv") if row["group"] == group]


def by_label(group: str) -> list[Row]:
    """One row a label, whose figures are means over the seeds."""
    seeds: dict[str, list[Row]] = {}
    for row in accuracies(group):
        seeds.setdefault(row["label"], []).append(row)
    return [
        {
            "Run": label,
            "First": _mean(rows, "first"),
            "Last": _mean(rows, "last"),
            "Harmonic mean": _mean(rows, "harmonic"),
            "Last, by seed": ", ".join(f"{row['last']} ({row['hardware']})" for row in rows),
            "Seeds": str(len(rows)),
            "Published last": _published_last(rows[0]["published"]),
        }
        for label, rows in seeds.items()
    ]


def _mean(rows: list[Row], column: str) -> str:
    if not rows[0][column]:
        return ""
    figure = f"{mean(float(row[column]) for row in rows):.2f}"
    interval = rows[0].get(f"{column}_interval")
    return f"{figure} ± {interval}" if interval and len(rows) == 1 else figure


def _published_last(keys: str) -> str:
    theirs = published_figures()
    return ", ".join("{last} ({method})".format(**theirs[key]) for key in keys.split(";") if key)


def _only(rows: list[Row], *columns: str) -> list[Row]:
    return [{column: row[column] for column in columns} for row in rows]


def times(names: Collection[str] | None = None) -> list[Row]:
    return [
        {"Run": row["label"], "Minutes": f"{int(row['seconds']) / 60:.0f}", "On": row["hardware"]}
        for row in read("results/times.csv")
        if names is None or row["name"] in names
    ]


def steps() -> list[Row]:
    return [
        {
            "Step (ms)": row["label"],
            "Ours": row["ours_ms"],
            "The authors' release": row["release_ms"],
            "Compiled PyTorch": row["compiled_pytorch_ms"],
        }
        for row in read("results/steps.csv")
    ]


def cpu_steps() -> list[Row]:
    return [
        {
            "Step (ms)": row["label"],
            "Batch": row["batch"],
            "Ours": row["ours_ms"],
            "Tuned PyTorch": row["tuned_pytorch_ms"],
            "Speed-up": f"{float(row['tuned_pytorch_ms']) / float(row['ours_ms']):.2f}",
            "Clock": row["clock"],
        }
        for row in read("results/cpu_steps.csv")
    ]


def calibration() -> list[Row]:
    headings = {
        "label": "Run",
        "accuracy": "Accuracy",
        "confidence": "Confidence",
        "error": "Error",
        "base_error": "On base",
        "novel_error": "On novel",
        "known_refused": "Known refused",
        "unknown_refused": "Unknown refused",
    }
    return [
        {heading: row[column] for column, heading in headings.items()}
        for row in read("results/calibration.csv")
    ]


def benchmark(name: str) -> list[Row]:
    """One row a case, and one column a measure."""
    cases: dict[str, Row] = {}
    for row in read("results/benchmarks.csv"):
        if row["table"] == name:
            cases.setdefault(row["case"], {"Case": row["case"]})[row["measure"]] = row["value"]
    return list(cases.values())


_FIGURES = ("Run", "First", "Last", "Harmonic mean")
TABLES: dict[str, Callable[[], list[Row]]] = {
    "headline": lambda: _only(by_label("full"), "Run", "Seeds", "Last", "Published last"),
    "headline_times": lambda: times(_HEADLINE_TIMES),
    "full": lambda: _only(by_label("full"), *_FIGURES, "Last, by seed", "Published last"),
    "weights": lambda: _only(by_label("weights"), "Run", "Last", "Published last"),
    "foundation": lambda: _only(by_label("foundation"), *_FIGURES, "Published last"),
    "times": times,
    "steps": steps,
    "cpu_steps": cpu_steps,
    "calibration": calibration,
    "score": lambda: benchmark("score"),
    "h100": lambda: benchmark("h100"),
    "input": lambda: benchmark("input"),
    "tables": lambda: benchmark("tables"),
    "growth": lambda: benchmark("growth"),
}


def table(name: str) -> str:
    rows = TABLES[name]() if name in TABLES else _only(by_label(name), *_FIGURES)
    if not rows:
        raise ValueError(f"{name!r} is neither a table nor a group of results/accuracy.csv.")
    text = tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
    return f"<!-- table: {name} -->\n\n{text}\n\n<!-- end -->"


def refreshed(text: str) -> str:
    return _MARKED.sub(lambda found: table(found[1]), text)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


if __name__ == "__main__":
    for page in pages():
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
