"""Results and predictions as text."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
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


def format_comparison(runs: Mapping[str, dict[str, Any]]) -> str:
    keys = (
        "headline",
        "first_accuracy",
        "last_accuracy",
        "average_accuracy",
        "harmonic_mean",
        "forgetting",
        "shots",
        "split_hash",
    )
    rows = [
        ["run", "score", "first", "last", "average", "harmonic", "forgetting", "shots", "split"]
    ]
    rows += [[name, *(results["summary"][key] for key in keys)] for name, results in runs.items()]
    unlike = len({results["summary"]["split_hash"] for results in runs.values()}) > 1
    caveat = "\n\nThe splits differ: these runs did not learn from and test on the same images."
    return aligned(rows) + caveat * unlike


def rank(
    images: Sequence[str], scores: Float[np.ndarray, "B C"], class_names: Sequence[str], top: int
) -> list[dict[str, Any]]:
    """Each image's `top` classes, best first."""
    return [
        {
            "image": image,
            "predictions": [
                {"class": class_names[c], "score": float(row[c])}
                for c in np.argsort(-row, kind="stable")[:top]
            ],
        }
        for image, row in zip(images, scores, strict=True)
    ]


def format_predictions(ranked: list[dict[str, Any]], layout: str) -> str:
    if layout == "json":
        return json.dumps(ranked, indent=1) + "\n"
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    if layout == "csv":
        rows.writerow(["image", "rank", "class", "score"])
    for entry in ranked:
        if layout == "text":
            print(printable(entry["image"]), file=text)
        for place, guess in enumerate(entry["predictions"], start=1):
            if layout == "csv":
                rows.writerow(
                    [
                        for_spreadsheet(entry["image"]),
                        place,
                        for_spreadsheet(guess["class"]),
                        f"{guess['score']:.6f}",
                    ]
                )
            else:
                print(f"  {guess['score']:7.4f}  {printable(guess['class'])}", file=text)
    return text.getvalue()


def format_explanation(why: Explanation, top: int) -> str:
    """Contributions are in the score's own units."""
    carriers = np.argsort(-why.primitives, kind="stable")[:top].tolist()
    rows: list[list[Any]] = [["primitive", "contributes"]]
    rows[0] += ["most like", "likeness"] * bool(why.sources)
    for number in carriers:
        rows.append([number, f"{why.primitives[number]:.4f}"])
        if why.sources:
            source = why.sources[number]
            rows[-1] += [f"{source.class_name} #{source.primitive}", source.likeness]
    shares = 100 * why.heat_map / (np.abs(why.heat_map).sum() or 1)
    reused = [[name, f"{carried:.4f}"] for name, carried in why.reused.items()]
    parts = [
        f"{printable(why.class_name)}: {why.score_name} score {why.score:.4f}",
        "Heat map, in percent:\n" + aligned([[f"{x:.1f}" for x in row] for row in shares]),
    ]
    if len(why.primitives) > 1:
        parts.append(
            f"The top {len(carriers)} of {len(why.primitives)} primitives:\n{aligned(rows)}"
        )
    if reused:
        parts.append(aligned([["reused base class", "contributes"], *reused[:top]]))
    return "\n\n".join(parts)
