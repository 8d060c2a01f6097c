"""Results and predictions as text."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from fscil_jax.learner.explanation import Explanation
from fscil_jax.text import aligned, for_spreadsheet, printable

_COLUMNS = {
    "accuracy": "accuracy*",
    "base_accuracy": "base",
    "novel_accuracy": "novel",
    "novel_only_accuracy": "novel only",
    "harmonic_mean": "harmonic",
}


def format_results(results: dict[str, Any]) -> str:
    """The table that ends a run."""
    summary, sessions = results["summary"], results["sessions"]
    others = [name for name in sessions[0]["scores"] if name != summary["headline"]]
    rows = [["session", "classes", *_COLUMNS.values(), *(f"({name})" for name in others)]]
    for session in sessions:
        rows.append(
            [session[key] for key in ("session", "classes", *_COLUMNS)]
            + [session["scores"][name]["accuracy"] for name in others]
        )
    return (
        f"{aligned(rows)}\n\n"
        f"* The headline: percent of {summary['tested_on']} images that the {summary['headline']} "
        f"score gets right.{' Other scores are in brackets.' * bool(others)}\n"
        f"Last {summary['last_accuracy']:.2f}, average {summary['average_accuracy']:.2f}, "
        f"drop {summary['performance_drop']:.2f}. "
        f"Shots: {summary['shots']}. Split: {summary['split_hash']}."
    )


def rank(
    images: Sequence[str],
    values: Float[np.ndarray, "B C"],
    class_names: Sequence[str],
    top: int,
    measure: str = "score",
) -> list[dict[str, Any]]:
    """Each image's `top` classes, best first."""
    return [
        {
            "image": image,
            "predictions": [
                {"class": class_names[c], measure: float(row[c])}
                for c in np.argsort(-row, kind="stable")[:top]
            ],
        }
        for image, row in zip(images, values, strict=True)
    ]


def format_predictions(ranked: list[dict[str, Any]], layout: str, measure: str = "score") -> str:
    """An image without predictions fits none of the classes."""
    if layout == "json":
        return json.dumps(ranked, indent=1) + "\n"
    text = io.StringIO()
    if layout == "csv":
        (rows := csv.writer(text, lineterminator="\n")).writerow(
            ["image", "rank", "class", measure]
        )
    for entry in ranked:
        guesses = [(guess["class"], guess[measure]) for guess in entry["predictions"]]
        if layout == "csv":
            cells = [
                [i, for_spreadsheet(name), f"{x:.6f}"] for i, (name, x) in enumerate(guesses, 1)
            ]
            rows.writerows(
                [for_spreadsheet(entry["image"]), *row] for row in cells or [[1, "", ""]]
            )
        else:
            lines = [f"{value:7.4f}  {printable(name)}" for name, value in guesses]
            print(printable(entry["image"]), *lines or ["none of these"], sep="\n  ", file=text)
    return text.getvalue()


def format_explanation(why: Explanation, top: int) -> str:
    """Contributions are in the score's own units."""
    carriers = np.argsort(-why.primitives, kind="stable")[:top].tolist()
    rows: list[list[Any]] = [["primitive", "contributes"]]
    rows[0] += ["most like", "likeness"] * bool(why.sources)
    for number in carriers:
        marked = f"{number} (linear)" if number == why.linear_primitive else number
        rows.append([marked, f"{why.primitives[number]:.4f}"])
        if why.sources:
            source = why.sources[number]
            rows[-1] += [
                f"{source.class_name} #{source.primitive}" + " (weak)" * source.weak,
                source.likeness,
            ]
    shares = 100 * why.heat_map / (np.abs(why.heat_map).sum() or 1)
    firm = {source.class_name for source in why.sources if not source.weak}
    reused = [
        [name + " (weak)" * (name not in firm), f"{carried:.4f}"]
        for name, carried in why.reused.items()
    ]
    parts = [
        f"{printable(why.class_name)}: {why.score_name} score {why.score:.4f}",
        "Heat map, in percent:\n" + aligned([[f"{x:.1f}" for x in row] for row in shares]),
    ]
    if len(why.primitives) > 1:
        parts.append(
            f"The top {len(carriers)} of {len(why.primitives)} primitives:\n{aligned(rows)}"
        )
    if why.linear_primitive in carriers:
        parts.append(
            "The linear primitive stands for the whole image's mean patch, and not for a part."
        )
    if reused:
        parts.append(aligned([["reused base class", "contributes"], *reused[:top]]))
    if why.sources and (weak := sum(why.sources[number].weak for number in carriers)):
        parts.append(
            f"WARNING: {weak} of these {len(carriers)} matches are weak. Below a likeness of 0.71, "
            "the nearest base primitive is mostly unlike, and its class means little."
        )
    return "\n\n".join(parts)
