"""The table that ends a run."""

from typing import Any

_COLUMNS = {
    "accuracy": "accuracy*",
    "base_accuracy": "base",
    "novel_accuracy": "novel",
    "novel_only_accuracy": "novel only",
    "harmonic_mean": "harmonic",
}


def format_results(results: dict[str, Any]) -> str:
    summary, sessions = results["summary"], results["sessions"]
    others = [name for name in sessions[0]["scores"] if name != summary["headline"]]
    rows = [["session", "classes", *_COLUMNS.values(), *(f"({name})" for name in others)]]
    for session in sessions:
        figures = [session[key] for key in _COLUMNS] + [session["scores"][name]["accuracy"] for name in others]
        rows.append([str(session["session"]), str(session["classes"])] + ["-" if x is None else f"{x:.2f}" for x in figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join(
        [
            *lines,
            "",
            f"* The headline: percent of {summary['tested_on']} images that the {summary['headline']} score gets right."
            + " Other scores are in brackets." * bool(others),
            f"Last {summary['last_accuracy']:.2f}, average {summary['average_accuracy']:.2f}, "
            f"drop {summary['performance_drop']:.2f}. The shots are {summary['shots']}; split {summary['split_hash']}.",
        ]
    )
