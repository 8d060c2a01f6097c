"""Semantic drift compensation (Yu et al. 2020): one lifelong space, whose old centres follow it."""

from jaxtyping import Array, Float

from fscil_jax.backbones import Features
from fscil_jax.interface import Session, Tree
from fscil_jax.methods.lifelong.embedding import Embedding, embed
from fscil_jax.scores.pooled import squared_distance


class Sdc(Embedding):
    default_head = "sdc"
    class_tables = ("centres",)

    @property
    def headline(self) -> str:
        return "lifelong"

    def enrol(self, params: Tree, session: Session) -> Tree:
        return {name: params["method"][name] for name in ("projection", "centres")}

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"lifelong": -squared_distance(embed(head, features.pooled), head["centres"])}
