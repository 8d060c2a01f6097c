"""Feature Space Composition (Zhao et al. 2020): a frozen base space beside the lifelong one.

docs/composition.md has the maths, and marks what is inferred.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fscil_jax.backbones import Features
from fscil_jax.core.options import Proportion
from fscil_jax.interface import Session, Tree
from fscil_jax.methods.lifelong.embedding import Embedding, Embeddings, embed, embed_all, network
from fscil_jax.scores.estimators import pca
from fscil_jax.scores.pooled import squared_distance


class Fsc(Embedding):
    """Its branch also has the `base` network, with `base_centres` and `base_axes` in its space."""

    default_head = "fsc"
    class_tables = ("lifelong/centres", "base/centres")

    a: Proportion = 0.5
    """The lifelong space's share of the distance."""
    also_a: tuple[Proportion, ...] = ()
    """More values of `a` to report, as scores named like `a=0.25`."""
    predict_by_pca: bool = False
    """Make `pca` the headline score."""
    incremental_pca: bool = False
    """Refit `P2` after each session, as the many-shot configs do."""

    def enrolled(self, now: Embeddings, params: Tree, session: Session) -> Tree:
        branch, tables = params["method"], super().enrolled(now, params, session)
        moments = pca.accumulate(branch.get("moments", {}), np.asarray(now))
        if self.incremental_pca:
            tables["moments"] = moments
        if session.index == 0:
            # A linear layer's output spans no more directions than the backbone has channels.
            spanned = min(self.dimensions, session.feature_shape[1])
            tables["axes"] = pca.components(moments, max(1, spanned // 2))
            base = network(params, session.layers)
            return tables | {
                "base": base,
                "base_centres": tables["centres"],
                "base_axes": tables["axes"],
            }
        if self.incremental_pca:
            tables["axes"] = pca.components(moments, branch["axes"].shape[1])
        new = session.examples.class_means(embed_all(branch["base"], params, session))
        return tables | {"base_centres": np.concatenate([branch["base_centres"], new])}

    @property
    def headline(self) -> str:
        return "pca" if self.predict_by_pca else "composite"

    def enrol(self, params: Tree, session: Session) -> Tree:
        branch, names = params["method"], ("centres", "axes")
        return {
            "lifelong": {name: branch[name] for name in ("projection", *names)},
            "base": {name: branch[f"base_{name}"] for name in names}
            | {"projection": branch["base"]["projection"]},
        }

    def keep_classes(self, head: Tree, kept: np.ndarray) -> Tree:
        return {name: space | {"centres": space["centres"][kept]} for name, space in head.items()}

    def other_backbones(self, params: Tree) -> dict[str, Tree]:
        return {"base": params["method"]["base"].get("backbone", params["backbone"])}

    def scores(  # type: ignore[override]
        self, head: Tree, features: Features, *, base: Features
    ) -> dict[str, Float[Array, "B C"]]:
        scores, reduced = {}, []
        for name, seen in (("base", base), ("lifelong", features)):
            space = head[name]
            pair = embed(space, seen.pooled), space["centres"]
            scores[name] = -squared_distance(*pair)
            reduced.append(-squared_distance(*(jnp.matmul(x, space["axes"]) for x in pair)))
        mixes = {"composite": self.a} | {f"a={a:g}": a for a in self.also_a}
        mixed = {
            name: (1 - a) * scores["base"] + a * scores["lifelong"] for name, a in mixes.items()
        }
        return scores | mixed | {"pca": reduced[0] + reduced[1]}
