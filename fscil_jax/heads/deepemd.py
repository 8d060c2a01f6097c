"""DeepEMD (Zhang et al., CVPR 2020) as a head: transport an image's patches to a class's map."""

from jaxtyping import Array, Float

from fscil_jax.backbones import Features
from fscil_jax.interface import Head, Session, Tree, tables
from fscil_jax.scores.sets import deep_emd

SCALE = 12.5


class DeepEmd(Head):
    class_tables = ("maps",)

    @property
    def headline(self) -> str:
        return "transport"

    def enrol(self, params: Tree, session: Session) -> Tree:
        maps = tables.class_means(
            session.features(params), lambda f: {"maps": f.patches.sum(axis=0)}
        )
        return tables.appended(params["head"], tables.stacked(maps))

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"transport": SCALE * deep_emd(features.patches, head["maps"])}
