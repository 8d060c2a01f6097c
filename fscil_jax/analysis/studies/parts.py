"""Whether primitives are parts, judged by CUB-200's part locations (Wah et al. 2011)."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from fscil_jax.analysis.run import Run, RunLike, one_run
from fscil_jax.analysis.studies.patches import own_terms
from fscil_jax.analysis.tables import Table
from fscil_jax.core.errors import UserError
from fscil_jax.data.views import View
from fscil_jax.learner.explanation import explained_score

Present = Bool[np.ndarray, "images n kinds"]  # Which kinds of part lie in each patch.
Places = Int[np.ndarray, " images"]

_PRIMITIVES = 3  # Of each class: those that carry most of its score.


def part_locations(run: RunLike, folder: str | os.PathLike[str] | None = None) -> Table:
    """Measure how often a top patch holds one of CUB's parts, beside CAM and chance.

    The second column is how often it holds the kind of part that it usually does in that class.

    Args:
        run: A run on CUB-200, whose head has explanations.
        folder: It has CUB's `images.txt` and `parts/`. By default it is the run's data.
    """
    run = one_run(run)
    explained_score(run.model.head, run.model.backbone)
    located = _located(Path(folder or run.data.location))
    figures: dict[str, list[np.ndarray]] = defaultdict(list)
    for label in run.tested_labels:
        positions = run.sample(None, range(label, label + 1))
        if len(positions) < 2:
            continue
        present = np.stack([_present(run, position, located) for position in positions])
        terms = own_terms(run, positions)
        cam = run.features(positions).patches @ run.mean_maps[label].mean(axis=0)
        order = np.argsort(-terms.sum(axis=(0, 1)), kind="stable")
        strongest = order[order != run.model.head.linear_primitive][:_PRIMITIVES]
        maps = {"the class's score": [terms.sum(axis=2)], "CAM of the class's mean": [cam]}
        maps |= {"its strongest primitives": [terms[..., k] for k in strongest]}
        for name, some in maps.items():
            for places in (each.argmax(axis=1) for each in some):
                figures[name].append(_hits(present, places))
        # A bird is mostly in the middle, which a map could know without looking.
        figures["the top place of another image"].append(
            _hits(present, np.roll(terms.sum(axis=2).argmax(axis=1), 1))
        )
        anywhere = (_hits(present, np.full(len(present), p)) for p in range(present.shape[1]))
        figures["any place"].append(np.mean(list(anywhere), axis=0))
    return Table(
        title=f"Parts under the top patches in {run.name}",
        note="A patch is on a part if it holds a visible part's location. The usual kind is the "
        "commonest under that map's top patch in the class's other images; left and right count "
        "as one kind.",
        columns=["top patch by", "on a part", "on its usual kind"],
        rows=[
            [name, *(100 * np.concatenate(hits).mean(axis=0)).tolist()]
            for name, hits in figures.items()
        ],
        chart="bars",
        unit="test images (%)",
    )


def _hits(present: Present, places: Places) -> Float[np.ndarray, "images 2"]:
    under = present[np.arange(len(places)), places]
    usual = (under.sum(axis=0) - under).argmax(axis=1)  # No image votes on its own.
    return np.stack([under.any(axis=1), under[np.arange(len(under)), usual]], axis=1).astype(float)


def _located(folder: Path) -> tuple[dict[str, np.ndarray], int]:
    """By file name, rows of a visible part's kind, x and y; and the number of kinds."""
    try:
        images, parts = (
            dict(
                line.split(maxsplit=1)
                for line in (folder / name).read_text().splitlines()
                if line.strip()
            )
            for name in ("images.txt", "parts/parts.txt")
        )
        rows = np.loadtxt(folder / "parts/part_locs.txt", ndmin=2)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{folder} must hold CUB's images.txt, parts/parts.txt and parts/part_locs.txt: {error}"
        ) from error
    sideless = [
        name.strip().removeprefix("left ").removeprefix("right ") for name in parts.values()
    ]
    kinds = dict(zip(map(int, parts), np.unique(sideless, return_inverse=True)[1], strict=True))
    by_image = defaultdict(list)
    for image, part, x, y, _ in rows[rows[:, 4] > 0]:
        by_image[int(image)].append((kinds[int(part)], x, y))
    by_name = {
        Path(path.strip()).name: np.reshape(by_image[int(n)], (-1, 3)) for n, path in images.items()
    }
    return by_name, len(set(sideless))


def _present(run: Run, position: int, located: tuple[dict[str, np.ndarray], int]) -> np.ndarray:
    (by_name, kinds), name = located, Path(run.test.ids[position]).name
    if name not in by_name:
        raise UserError(f"CUB's images.txt does not list {name}, so it has no part locations.")
    size, side = (
        run.originals.source.open(run.originals.rows[position]).size,
        round(run.model.feature_shape[0] ** 0.5),
    )
    shares = in_view(run.model.settings.view, size, by_name[name][:, 1:])
    inside = ((shares >= 0) & (shares < 1)).all(axis=1)
    column, row = (side * shares[inside]).astype(int).T
    present = np.zeros((side**2, kinds), bool)
    present[row * side + column, by_name[name][inside, 0].astype(int)] = True
    return present


def in_view(view: View, size: tuple[int, int], points: Float[np.ndarray, "k 2"]) -> np.ndarray:
    """Where an image's points (x, y) are in its test view, as shares of that view's side."""
    if view.fit == "stretch":
        return points / size
    scale = view.enlarged / (np.array(size) if view.fit == "stretch_crop" else min(size))
    return 0.5 + (points - np.array(size) / 2) * scale / view.size
