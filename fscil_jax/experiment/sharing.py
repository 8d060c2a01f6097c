"""How much of one run's base session another can take. `init_from` and sweeps both ask here."""

from dataclasses import dataclass

from fscil_jax.config.settings import Settings
from fscil_jax.errors import UserError
from fscil_jax.options import Affects

# With any of these changed, the stored weights would not mean what they meant.
_MUST_MATCH = (
    "backbone.name",
    "backbone.weights",
    "view.size",
    "view.fit",
    "view.resize",
    "view.interpolation",
    "view.normalisation",
)


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """What a run finds in a donor that has the same base images.

    Attributes:
        refusal: why it can take nothing, if so.
        whole: whether nothing is left to train in the base session.
        stages: otherwise, how many of its stages are done.
        head: whether the base classes are enrolled too.
        ignored: fields with which the donor trained what is taken, and that differ here.
    """

    refusal: str | None = None
    whole: bool = False
    stages: int = 0
    head: bool = False
    ignored: tuple[str, ...] = ()

    @property
    def exact_saving(self) -> tuple[bool, bool, int] | None:
        """Larger where more is spared. None if training anew would give another result."""
        exact = not self.refusal and not self.ignored
        return (self.whole, self.head, 0 if self.whole else self.stages) if exact else None


def compare(settings: Settings, donor: Settings) -> Sharing:
    changed = donor.differences(settings)
    try:
        stages = settings.chosen_method.stages_done_by(donor.chosen_method)
    except UserError as error:
        return Sharing(refusal=str(error))
    for name in _MUST_MATCH + ("method",) * (not stages):
        if name in changed:
            advice = " To score with another head, keep its method and set head=."
            theirs, ours = changed[name]
            return Sharing(
                refusal=f"its {name} is {theirs!r}, not {ours!r}.{advice * (name == 'method')}"
            )

    def within(
        *sections: str | None, affecting: tuple[Affects, ...] = (Affects.BASE,)
    ) -> list[str]:
        found = (name for name in changed if name.partition(".")[0] in sections)
        return [name for name in found if settings.affects(name) in affecting]

    own, view = within("method", settings.method), within("view", *settings.view.transforms)
    common = (*within("seed", settings.data.name), *view, *within("backbone", "train"))
    whole = not (stages and (own or view))
    other_head = within("head", settings.head, affecting=(Affects.BASE, Affects.HEAD))
    other_head += within(settings.method, affecting=(Affects.HEAD,))
    same_features = (settings.mirrors, settings.blends) == (donor.mirrors, donor.blends)
    return Sharing(
        whole=whole,
        stages=stages,
        head=whole and not other_head and same_features,
        ignored=(*common, *(() if stages else own)),
    )
