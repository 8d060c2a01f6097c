"""A view of any method's features, and the studies of Feature Space Composition's two spaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fscil_jax.analysis.run import Run, RunLike, one_run
from fscil_jax.analysis.studies.patches import labels_of, spread_labels
from fscil_jax.analysis.tables import Table, by_session, percent
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples
from fscil_jax.interface import Tree
from fscil_jax.methods.lifelong.embedding import embed
from fscil_jax.scores.transforms import normalise

SHARES = tuple(step / 10 for step in range(11))
_SPACES = ("base", "lifelong", "composite")


def lifelong_share(run: RunLike, shares: Sequence[float] = SHARES) -> Table:
    """Measure accuracy against `a`, the lifelong space's share, which has no part in training.

    Args:
        run: A run of the method `fsc`.
        shares: The values of `a`, from 0 to 1.
    """
    run = one_run(run)
    _check_fsc(run)
    if not all(0 <= a <= 1 for a in shares):
        raise UserError(f"Shares lie between 0 and 1, and {shares} do not.")
    right = []
    for scores, labels in run.scores():
        mixes = ((1 - a) * scores["base"] + a * scores["lifelong"] for a in shares)
        right.append(np.stack([mix.argmax(axis=1) == labels for mix in mixes], axis=1))
    is_base = run.test.labels < run.base_classes
    groups = {"all": np.ones_like(is_base), "base": is_base, "novel": ~is_base}
    curves = {name: percent([np.concatenate(right)[at]]) for name, at in groups.items() if at.any()}
    return Table(
        title=f"The lifelong space's share in {run.name}",
        note=f"After session {run.session}. To choose a, use a run with protocol.validation.",
        columns=["a", *(f"{name} classes" for name in curves)],
        rows=list(zip(shares, *curves.values(), strict=True)),
        chart="lines",
    )


def current_session(run: RunLike) -> Table:
    """Give each of `fsc`'s spaces' accuracy on the classes that a session has just taught."""
    run = one_run(run)
    _check_fsc(run)
    curves = [
        (space, [session["scores"][space]["accuracy_by_session"][-1] for session in run.sessions])
        for space in _SPACES
    ]
    note = "On the classes that each session has just taught, choosing among all classes so far."
    return by_session(f"Current-session accuracy by space in {run.name}", note, curves)


def space_view(run: RunLike, classes: Sequence[str] | None = None, per_class: int = 30) -> Table:
    """Bring some classes' test images down to two dimensions by t-SNE.

    A run of `fsc` has a view of each of its spaces. Any other has one, of its pooled features at
    unit length. The note gives each space's silhouette, which is taken before t-SNE.

    Args:
        run: A run of any method.
        classes: Their names. By default five base and five novel ones are taken at even steps.
        per_class: How many test images of each class to show.
    """
    from sklearn.manifold import TSNE  # Slow to import.
    from sklearn.metrics import silhouette_score

    run = one_run(run)
    chosen = labels_of(run, classes) if classes else spread_labels(run, 5)
    examples = run.test[np.concatenate([run.sample(per_class, range(c, c + 1)) for c in chosen])]
    if not 2 <= len(set(chosen)) < len(examples):
        raise UserError("A view of the spaces needs two classes, and more images than classes.")
    points = _embedded(run, examples)
    flatten = TSNE(perplexity=min(30, (len(examples) - 1) / 3), random_state=0).fit_transform
    apart = (f"{name} {silhouette_score(x, examples.labels):.3f}" for name, x in points.items())
    return Table(
        title=f"The features of {run.name}",
        note="t-SNE of test images. The silhouette, which is lower the more the classes overlap, "
        f"is taken before t-SNE: {', '.join(apart)}.",
        columns=["space", "class", "x", "y"],
        rows=[
            [space, run.class_names[label], *place]
            for space, embeddings in points.items()
            for label, place in zip(examples.labels, flatten(embeddings).tolist(), strict=True)
        ],
        chart="points",
    )


def _embedded(run: Run, examples: Examples) -> dict[str, np.ndarray]:
    """The images in each of the run's spaces."""

    def pooled(weights: Tree) -> Any:
        batches = run.model.extractor.sibling().stream(run.params | {"backbone": weights}, examples)
        return np.concatenate([batch.pooled for batch in batches])

    newest = pooled(run.params["backbone"])
    if run.manifest.config["head"] != "fsc":
        return {"pooled features": np.asarray(normalise(newest))}
    head, a = run.params["head"], run.manifest.config["fsc"]["a"]
    base = np.asarray(
        embed(head["base"], pooled(run.model.head.other_backbones(run.params)["base"]))
    )
    lifelong = np.asarray(embed(head["lifelong"], newest))
    composite = np.hstack([(1 - a) ** 0.5 * base, a**0.5 * lifelong])
    return {"base": base, "lifelong": lifelong, "composite": composite}


def _check_fsc(run: Run) -> None:
    if run.manifest.config["head"] != "fsc":
        raise UserError(f"{run.name} has one space. This study needs a run with method=fsc.")
