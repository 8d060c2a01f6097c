"""What novel classes take from base ones: the Comp-FSCIL paper's Table 7 and Figure 7."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxtyping import Array, Float

from fscil_jax.analysis.run import Run, RunLike, one_run
from fscil_jax.analysis.studies.patches import crops, labels_of, own_terms, spread_labels
from fscil_jax.analysis.tables import Gallery, Table, percent
from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.core.seeds import generator
from fscil_jax.learner.explanation import base_sources, by_base_class
from fscil_jax.scores import sets
from fscil_jax.scores.attribution import importance, likeness, nearest_primitives
from fscil_jax.scores.composition import composition_score
from fscil_jax.scores.transforms import normalise, power_transform

Primitives = Float[np.ndarray, "C N d"]
Rows = Float[np.ndarray, "rows d"]

RATIOS = (1, 2, 5, 10, 20, 50, 80, 90)
_SEARCHED_PER_CLASS = 30  # Test images.


def reused_classes(run: RunLike, top: int = 3) -> Table:
    """List the base classes that each novel class's important primitives are most like.

    Args:
        run: A run with the head `comp`.
        top: How many base classes to list for each.
    """
    run = one_run(run)
    primitives, rows = _primitives(run), []
    if run.model.head.explained != "composition":
        raise UserError(
            f"In {run.name}, a primitive's importance depends on the image. Use explain."
        )
    for label in run.novel_classes:
        sources = base_sources(run.params["head"], label, run.class_names[: run.base_classes])
        weights = np.asarray(importance(primitives[label]))
        owners = list(by_base_class(sources, weights).items())
        listed = ", ".join(f"{name} ({100 * part:.0f} %)" for name, part in owners[:top])
        rows.append(
            [run.class_names[label], listed, float(weights @ [s.likeness for s in sources])]
        )
    return Table(
        title=f"Reused primitives in {run.name}",
        note="In brackets: the share of the class that lies in primitives most like that base "
        "class's. Likeness is their absolute cosine, after centring. Both weight a primitive by "
        "its part in the score of an image that matches the class perfectly.",
        columns=["novel class", "base classes", "likeness"],
        rows=rows,
    )


def primitive_grid(run: RunLike, classes: Sequence[str] | None = None, each: int = 3) -> Gallery:
    """Show the patch that is closest to a primitive, in each of several classes.

    This is Figure 7 of Comp-FSCIL.

    Args:
        run: A run whose head has primitives.
        classes: The names of those whose primitives are shown, by default three novel ones.
        each: How many of a class's most important primitives to show.
    """
    run = one_run(run)
    primitives, names = _primitives(run), run.class_names
    novel = [label for label in spread_labels(run, 3) if label in run.novel_classes]
    labels = labels_of(run, classes) if classes else novel
    rows = [(label, number) for label in labels for number in _carriers(run, label, each)]
    chosen = np.stack([primitives[row] for row in rows])
    nearest, _ = nearest_primitives(chosen, _flat(primitives[: run.base_classes]))
    columns = list(dict.fromkeys([*labels, *(np.asarray(nearest) // primitives.shape[1]).tolist()]))
    pictures, values = [], []
    for label in columns:
        positions = run.sample(_SEARCHED_PER_CLASS, range(label, label + 1))
        patches = power_transform(run.features(positions).patches, _power(run))
        patches = np.asarray(patches) - run.params["head"].get("space", {}).get("origin", 0)
        cosines = np.abs(likeness(chosen, _flat(patches)))
        images, places = np.divmod(cosines.argmax(axis=1), patches.shape[1])
        pictures.append(crops(run, positions[images], places))
        values.append(cosines.max(axis=1))
    return Gallery(
        title=f"Primitives across classes in {run.name}",
        note="A row is one of a novel class's most important primitives. The columns are those "
        "classes, then the base classes with the closest primitives. A cell is the class's closest "
        f"patch among {_SEARCHED_PER_CLASS} test images, with their absolute cosine.",
        rows=[f"{names[label]} #{number}" for label, number in rows],
        columns=[names[label] for label in columns],
        pictures=np.stack(pictures, axis=1),
        values=np.stack(values, axis=1),
    )


def replaced_primitives(
    run: RunLike, ratios: Sequence[float] = RATIOS, per_class: int | None = None
) -> Table:
    """Measure the novel-only accuracy that is kept as base primitives replace novel ones.

    This is Table 7 of Comp-FSCIL, with a column for each set score.

    Args:
        run: A run with novel classes.
        ratios: The percentages of the novel primitives to replace.
        per_class: How many test images of each class to use, by default all.
    """
    run = one_run(run)
    if not all(0 <= ratio <= 100 for ratio in ratios):
        raise UserError(f"Ratios are percentages, and {ratios} are not.")
    positions, base = run.sample(per_class, run.novel_classes), run.base_classes
    scorers: dict[str, tuple[Callable[[Array, Array], Array], Primitives]] = {
        "pooled": (sets.pooled_match, run.mean_maps),
        "all-match": (sets.all_match, run.mean_maps),
        "max-match": (sets.max_match, run.mean_maps),
    }
    if run.model.head.explained == "composition":
        scorers["composition"] = partial(composition_score, power=_power(run)), _primitives(run)
    scorers["prototype"] = sets.pooled_match, run.mean_maps.mean(axis=1, keepdims=True)
    curves, before = [], []
    for name, (score, primitives) in scorers.items():
        novel, find = primitives[base:], _alike if name == "composition" else _aligned
        versions = _partly_replaced(
            novel, find(_flat(novel), _flat(primitives[:base])), (0, *ratios)
        )
        batches = run.apply(partial(_best_by_version, score), versions, positions)
        intact, *kept = percent(base + best == labels[:, None] for best, labels in batches)
        curves.append([100 * accuracy / intact if intact else None for accuracy in kept])
        before.append(f"{name} {intact:.2f}")
    return Table(
        title=f"Replacing novel primitives in {run.name}",
        note="Primitives, drawn at random, give way to the most alike base primitive at their own "
        "length. The pooled and matching scores take a class's mean map as its primitives. A "
        "prototype, the paper's baseline, is one primitive and so is replaced whole. With none "
        f"replaced, novel-only accuracy on {len(positions):,} images is: {', '.join(before)}.",
        columns=["primitives replaced (%)", *scorers],
        rows=list(zip(ratios, *curves, strict=True)),
        chart="lines",
        unit="novel-only accuracy kept (%)",
    )


def _alike(rows: Rows, sources: Rows) -> Rows:
    """Stand-ins for the composition score, which sees neither a row's mean nor its sign."""
    nearest, cosines = map(np.asarray, nearest_primitives(rows, sources))
    scale = np.sign(cosines) * rows.std(axis=1) / np.maximum(sources[nearest].std(axis=1), 1e-12)
    return sources[nearest] * scale[:, None]


def _aligned(rows: Rows, sources: Rows) -> Rows:
    """Stand-ins for the scores of plain cosines."""
    directions = np.asarray(normalise(sources))
    nearest = [(directions @ row).argmax() for row in rows]
    return directions[nearest] * np.linalg.norm(rows, axis=1, keepdims=True)


def _partly_replaced(
    novel: Primitives, stand_ins: Rows, ratios: Sequence[float]
) -> Float[np.ndarray, "V C N d"]:
    rows = _flat(novel)
    turn = generator(0, "replaced").permutation(len(rows))[:, None]
    versions = [np.where(turn < round(r / 100 * len(rows)), stand_ins, rows) for r in ratios]
    return np.reshape(versions, (len(ratios), *novel.shape))


def _best_by_version(
    score: Callable[[Array, Array], Array], versions: Float[Array, "V C N d"], features: Features
) -> Array:
    scores = score(features.patches, versions.reshape(-1, *versions.shape[2:]))
    return scores.reshape(-1, *versions.shape[:2]).argmax(axis=2)


def _carriers(run: Run, label: int, count: int) -> list[int]:
    """The primitives that carry most of a class's score, passing over near copies."""
    positions = run.sample(_SEARCHED_PER_CLASS, range(label, label + 1))
    carried, primitives = own_terms(run, positions).sum(axis=(0, 1)), _primitives(run)[label]
    overlap = np.square(likeness(primitives, primitives))
    chosen: list[int] = []
    for _ in range(min(count, len(carried))):
        carried[chosen] = -1
        chosen.append(int(carried.argmax()))
        carried *= 1 - overlap[chosen[-1]]
    return chosen


def _primitives(run: Run) -> Primitives:
    if not run.model.head.has_primitives:
        raise UserError(f"The head of {run.name}, {run.model.settings.head}, has no primitives.")
    return run.params["head"]["primitives"]


def _power(run: Run) -> float:
    return getattr(run.model.head, "power", 1.0)


def _flat(sets: Float[np.ndarray | Array, "C N d"]) -> Rows:
    return np.asarray(sets).reshape(-1, sets.shape[-1])
