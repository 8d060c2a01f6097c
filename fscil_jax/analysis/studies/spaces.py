"""The studies of Feature Space Composition's two spaces."""

from collections.abc import Sequence

import numpy as np

from fscil_jax.analysis.run import Run
from fscil_jax.analysis.studies.accuracy import by_session
from fscil_jax.analysis.studies.patches import labels_of, spread_labels
from fscil_jax.analysis.tables import Table, percent
from fscil_jax.core.errors import UserError
from fscil_jax.methods.lifelong.embedding import embed

SHARES = tuple(step / 10 for step in range(11))
_SPACES = ("base", "lifelong", "composite")


def lifelong_share(run: Run, shares: Sequence[float] = SHARES) -> Table:
    """Measure accuracy against `a`, the lifelong space's share, which has no part in training.

    Args:
        run: A run of the method `fsc`.
        shares: The values of `a`, from 0 to 1.
    """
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


def current_session(run: Run) -> Table:
    """Give each of `fsc`'s spaces' accuracy on the classes that a session has just taught."""
    _check_fsc(run)
    curves = [
        (space, [session["scores"][space]["accuracy_by_session"][-1] for session in run.sessions])
        for space in _SPACES
    ]
    note = "On the classes that each session has just taught, choosing among all classes so far."
    return by_session(f"Current-session accuracy by space in {run.name}", note, curves)


def space_view(run: Run, classes: Sequence[str] | None = None, per_class: int = 30) -> Table:
    """Bring some classes' test images down to two dimensions by t-SNE, in each space.

    The note gives each space's silhouette, which is taken before t-SNE.

    Args:
        run: A run of the method `fsc`.
        classes: Their names. By default five base and five novel ones are taken at even steps.
        per_class: How many test images of each class to show.
    """
    from sklearn.manifold import TSNE  # Slow to import.
    from sklearn.metrics import silhouette_score

    _check_fsc(run)
    chosen = labels_of(run, classes) if classes else spread_labels(run, 5)
    examples = run.test[np.concatenate([run.sample(per_class, range(c, c + 1)) for c in chosen])]
    if not 2 <= len(set(chosen)) < len(examples):
        raise UserError("A view of the spaces needs two classes, and more images than classes.")
    head, others = run.params["head"], run.model.head.other_backbones(run.params)
    points = {}
    for space, weights in (("base", others["base"]), ("lifelong", run.params["backbone"])):
        batches = run.model.extractor.sibling().stream(run.params | {"backbone": weights}, examples)
        points[space] = np.concatenate([embed(head[space], batch.pooled) for batch in batches])
    a = run.manifest.config["fsc"]["a"]
    points["composite"] = np.hstack([(1 - a) ** 0.5 * points["base"], a**0.5 * points["lifelong"]])
    flatten = TSNE(perplexity=min(30, (len(examples) - 1) / 3), random_state=0).fit_transform
    apart = (f"{name} {silhouette_score(x, examples.labels):.3f}" for name, x in points.items())
    return Table(
        title=f"The spaces of {run.name}",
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


def _check_fsc(run: Run) -> None:
    if run.manifest.config["head"] != "fsc":
        raise UserError(f"{run.name} has one space. This study needs a run with method=fsc.")
