"""Which patches of an image matter: the Comp-FSCIL paper's Figures 3, 5 and 6."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from fscil_jax.analysis.run import Positions, Run, RunLike, one_run, runs_in
from fscil_jax.analysis.tables import Gallery, Table, percent
from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError, look_up
from fscil_jax.core.seeds import generator
from fscil_jax.interface import Tree
from fscil_jax.learner.explanation import as_grid, explained_score, terms_of
from fscil_jax.scores.chunking import in_chunks

_SEARCHED_PER_CLASS = 50  # Test images.


def activation_maps(*runs: RunLike, classes: Sequence[str] | None = None) -> Gallery:
    """Show each run's map of the true class, on the first test image of some classes.

    This is Figure 3 of Comp-FSCIL. A head with primitives gives CF-CAM, and another its CAM.

    Args:
        runs: They must have been tested on the same images.
        classes: Their names. By default four base and four novel ones are taken at even steps.
    """
    opened = runs_in(runs)
    first = opened[0]
    labels = labels_of(first, classes) if classes else spread_labels(first)
    positions = np.concatenate([first.sample(1, range(label, label + 1)) for label in labels])
    maps: list[list[np.ndarray | None]] = [[None] * len(labels)]
    rows = ["image"]
    for run in opened:
        if run.test.ids[run.sample(1)].tolist() != first.test.ids[first.sample(1)].tolist():
            raise UserError(f"{run.name} and {first.name} were not tested on the same images.")
        maps.append([as_grid(own_terms(run, at[None])[0].sum(axis=1)) for at in positions])
        rows.append(f"{run.name}: {'CF-CAM' if run.model.head.has_primitives else 'CAM'}")
    return Gallery(
        title="Class activation maps",
        note="Each patch's part in the true class's score, on that class's first test image. "
        "Bright is large. Black is zero or less, or else the least part.",
        rows=rows,
        columns=[first.class_names[label] for label in labels],
        pictures=np.stack([first.pictures(positions)] * len(rows)),
        heat_maps=maps,
    )


def important_patches(
    run: RunLike, classes: Sequence[str] | None = None, count: int = 5
) -> Gallery:
    """Show the patches that add most to each class's score, and those that add least.

    This is Figure 6 of Comp-FSCIL.

    Args:
        run: A run whose head has explanations.
        classes: Their names, by default all.
        count: How many patches of each kind to show for a class.
    """
    run = one_run(run)
    if count < 1:
        raise UserError(f"count must be at least 1, not {count}.")
    labels = labels_of(run, classes) if classes else run.tested_labels
    count = min(count, run.model.feature_shape[0] // 2)
    pictures, values = [], []
    for label in labels:
        positions = run.sample(_SEARCHED_PER_CLASS, range(label, label + 1))
        maps = own_terms(run, positions).sum(axis=2)
        chosen = np.concatenate([_best_apart(maps, count), _best_apart(-maps, count)[::-1]])
        images, patches = np.divmod(chosen, maps.shape[1])
        pictures.append(crops(run, positions[images], patches))
        values.append(maps.flat[chosen])
    places = range(1, count + 1)
    return Gallery(
        title=f"The most and least important patches in {run.name}",
        note=f"Among a class's first {_SEARCHED_PER_CLASS} test images, one patch an image where "
        "there are enough. Each is shown with its neighbours, and with its part in the score, "
        "times 100.",
        rows=[run.class_names[label] for label in labels],
        columns=[*(f"most {k}" for k in places), *(f"least {k}" for k in reversed(places))],
        pictures=np.stack(pictures),
        values=100 * np.stack(values),
    )


def top_patches(run: RunLike, per_class: int | None = None) -> Table:
    """Measure accuracy when a class is scored by only its k largest patches, or k random ones.

    This is Figure 5 of Comp-FSCIL.

    Args:
        run: A run whose head has explanations.
        per_class: How many test images of each class to use, by default all.
    """
    run = one_run(run)
    head, (n, _), positions = run.model.head, run.model.feature_shape, run.sample(per_class)
    name = explained_score(head, run.model.backbone)
    kept = np.unique(np.minimum(2 ** np.arange(n.bit_length() + 1), n))
    shuffled = generator(0, "patches").permutation(n)
    primitives = run.params["head"]["primitives"].shape[1] if head.has_primitives else 1
    per_image = len(run.class_names) * n * primitives

    def choose(table: Tree, features: Features) -> Int[Array, "B 2 K"]:
        def chunk(images: Array) -> Array:
            maps = head.contributions(table, Features(*(part[images] for part in features)))
            maps = maps.sum(axis=3)
            orders = jnp.stack([jax.lax.top_k(maps, n)[0], maps[..., shuffled]], axis=1)
            return jnp.matmul(orders, jnp.arange(n)[:, None] < kept[None]).argmax(axis=2)

        return in_chunks(chunk, jnp.arange(len(features.pooled)), elements_per_row=per_image)

    batches = run.apply(choose, run.params["head"], positions)
    best, random = percent(choices == labels[:, None, None] for choices, labels in batches)
    return Table(
        title=f"Keeping the top patches in {run.name}",
        note=f"Each class's {name} score keeps only its k largest terms, or those of k fixed "
        f"random places, on {len(positions):,} images.",
        columns=["patches kept", "most important", "random"],
        rows=list(zip(kept.tolist(), best, random, strict=True)),
        chart="lines",
    )


def own_terms(run: Run, positions: Positions) -> Float[np.ndarray, "k n N"]:
    """For test images of one class, each patch and primitive's part in that class's score."""
    features, head = run.features(positions), run.model.head
    explained_score(head, run.model.backbone)
    table, label = run.params["head"], run.labels(positions)[0]
    # One by one: classes differ in their numbers of images, and each would be compiled anew.
    singles = (Features(x[None], pooled[None]) for x, pooled in zip(*features, strict=True))
    return np.stack([terms_of(head, table, label, image) for image in singles])


def crops(run: Run, positions: Positions, patches: Positions) -> UInt8[np.ndarray, "k h w 3"]:
    """The pixels of these patches, and of their neighbours as far as the image goes."""
    pictures = run.pictures(positions)
    size, side = pictures.shape[1], round(run.model.feature_shape[0] ** 0.5)
    width = min(3 * size // side, size // 2)
    centres = (np.stack(np.divmod(patches, side), axis=1) + 0.5) * size / side
    corners = np.rint(centres - width / 2).astype(int).clip(0, size - width)
    return np.stack(
        [p[y : y + width, x : x + width] for p, (y, x) in zip(pictures, corners, strict=True)]
    )


def labels_of(run: Run, classes: Sequence[str]) -> list[int]:
    known = {name: label for label, name in enumerate(run.class_names)}
    names = [classes] if isinstance(classes, str) else classes
    return [look_up("class", name, known) for name in names]


def spread_labels(run: Run, each: int = 4) -> list[int]:
    """Some base and some novel classes, at even steps, so that no one has picked them."""
    groups = (
        [c for c in run.tested_labels if (c >= run.base_classes) == novel]
        for novel in (False, True)
    )
    return [label for group in groups for label in group[:: max(1, len(group) // each)][:each]]


def _best_apart(maps: Float[np.ndarray, "k n"], count: int) -> Positions:
    """Flat indices of large entries: every image's largest, before any image's second."""
    places = np.argsort(np.argsort(-maps, axis=1), axis=1)
    chosen = np.lexsort((-maps.ravel(), places.ravel()))[:count]
    return chosen[np.argsort(-maps.flat[chosen], kind="stable")]
