"""How much of one run's base session another can take. `init_from` and sweeps both ask here."""

from dataclasses import dataclass

from fscil_jax.config.settings import Settings
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Affects
from fscil_jax.interface import BaseOnly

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
_ALWAYS_READ = "seed", "train.precision", "backbone.frozen", "view.augment", "view.quick_decoding"


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """What a run finds in a donor that has the same base images.

    Attributes:
        refusal: why it can take nothing, if so.
        whole: whether nothing is left to train in the base session.
        stages: otherwise, how many of its stages are done.
        head: whether the base classes are enrolled too.
        unlike: fields with which the donor trained what is taken, and that differ here.
        taken: those of them that only that training reads, and which so become the donor's.
    """

    refusal: str | None = None
    whole: bool = False
    stages: int = 0
    head: bool = False
    unlike: tuple[str, ...] = ()
    taken: tuple[str, ...] = ()

    @property
    def saving(self) -> tuple[bool, bool, int]:
        """Larger where more is spared."""
        return self.whole, self.head, 0 if self.whole else self.stages

    @property
    def exact_saving(self) -> tuple[bool, bool, int] | None:
        """None if training anew would give another result."""
        return None if self.refusal or self.unlike else self.saving


def compare(settings: Settings, donor: Settings) -> Sharing:
    changed = donor.differences(settings)
    try:
        stages = settings.chosen_method.stages_done_by(donor.chosen_method)
    except UserError as error:
        return Sharing(refusal=str(error))
    for name in _MUST_MATCH + ("method",) * (not stages):
        if name in changed:
            theirs, ours = changed[name]
            refusal = f"its {name} is {theirs!r}, not {ours!r}."
            if name == "method":
                refusal += " To score with another head, keep its method and set head=."
            return Sharing(refusal=refusal)

    def within(
        *sections: str | None, affecting: tuple[Affects, ...] = (Affects.BASE,)
    ) -> list[str]:
        found = (name for name in changed if name.partition(".")[0] in sections)
        return [name for name in found if settings.affects(name) in affecting]

    own, view = within("method", settings.method), within("view", *settings.view.transforms)
    whole = not (stages and (own or view))
    trained_with = within("train", "calibration") + ([] if stages else own)
    unlike = (*within("seed", settings.data.name, "backbone"), *view, *trained_with)
    other_head = within("head", "names", settings.head, affecting=(Affects.BASE, Affects.HEAD))
    other_head += within(settings.method, affecting=(Affects.HEAD,))
    same_features = (settings.mirrors, settings.blends) == (donor.mirrors, donor.blends)
    return Sharing(
        whole=whole,
        stages=stages,
        head=whole and not other_head and same_features,
        unlike=unlike,
        taken=tuple(name for name in unlike if not _read_later(name, settings, whole=whole)),
    )


def _read_later(name: str, settings: Settings, *, whole: bool) -> bool:
    """Whether a field of the base session's training also acts on what follows it."""
    section, method = name.partition(".")[0], settings.chosen_method
    if name in _ALWAYS_READ or section == settings.data.name:
        return True
    if section in ("train", "calibration", settings.method):
        return name == "train.epochs" and not whole
    return not (whole and type(method).stages is BaseOnly.stages)
