"""Results and predictions as text."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from fscil_jax.core.text import aligned, as_csv, printable
from fscil_jax.learner.explanation import Explanation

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
    brackets = " Other scores are in brackets." if others else ""
    return (
        f"{aligned(rows)}\n\n"
        f"* The headline: percent of {summary['tested_on']} images that the {summary['headline']} "
        f"score gets right.{brackets}\n"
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
    rows: list[list[Any]] = [["image", "rank", "class", measure]]
    lines = []
    for entry in ranked:
        image, guesses = entry["image"], [(g["class"], g[measure]) for g in entry["predictions"]]
        cells = [[number, name, round(x, 6)] for number, (name, x) in enumerate(guesses, 1)]
        rows += ([image, *row] for row in cells or [[1, "", ""]])
        shown = [f"  {value:7.4f}  {printable(name)}" for name, value in guesses]
        lines += [printable(image), *(shown or ["  none of these"])]
    return as_csv(rows) if layout == "csv" else "\n".join([*lines, ""])


def format_explanation(why: Explanation, top: int) -> str:
    """Contributions are in the score's own units."""
    carriers = np.argsort(-why.primitives, kind="stable")[:top].tolist()
    rows: list[list[Any]] = [["primitive", "contributes"]]
    if why.sources:
        rows[0] += ["most like", "likeness"]
    for number in carriers:
        marked = f"{number} (linear)" if number == why.linear_primitive else number
        rows.append([marked, f"{why.primitives[number]:.4f}"])
        if why.sources:
            source = why.sources[number]
            like = f"{source.class_name} #{source.primitive}"
            rows[-1] += [f"{like} (weak)" if source.weak else like, source.likeness]
    shares = 100 * why.heat_map / (np.abs(why.heat_map).sum() or 1)
    firm = {source.class_name for source in why.sources if not source.weak}
    reused = [
        [name if name in firm else f"{name} (weak)", f"{carried:.4f}"]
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
