"""What trains the backbone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool

from fscil_jax.backbones import Backbone, Features, Images, Pretrained
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Options
from fscil_jax.core.registry import REGISTRY, wrong_signature
from fscil_jax.core.trees import Tree
from fscil_jax.data.views import View
from fscil_jax.interface.network import Network
from fscil_jax.interface.optimisers import Training
from fscil_jax.interface.session import Session
from fscil_jax.interface.stage import Stage


@dataclass(frozen=True)
class RecipeChoice:
    """What the recipe keys chose. `frozen` is the backbone, if it is a frozen preset."""

    frozen: type[Pretrained] | None
    paper: bool
    paper_weight: float


def _breach(part: type["Method"]) -> str | None:
    if not hasattr(part, "default_head") and "default_head" not in part.model_fields:
        return f'{part.__name__} must name its head, as in default_head = "prototype"'
    if part.stages is Method.stages and callable(getattr(part, "stage", None)):
        return f"{part.__name__} must define stages, as only BaseOnly calls stage"
    hooks = "begin", "stages", "finish", "start_session", "end_session", "embed"
    return wrong_signature(part, Method, *hooks)


@REGISTRY.base_class("method", _breach)
class Method(Options):
    """Each session runs `begin`, the `stages`, then `finish`.

    Attributes:
        default_head: its name.
        needs_old_data: whether it gets `Session.earlier`.
        needs_training: whether it is meaningless without epochs. It is true of every class that
            defines a `loss`, a `stage` or `stages`, unless that class says otherwise.
        lifelong: whether it keeps training the backbone after the base session.
        backbone_type: the class that its backbone must be of.
        embeds_with: the paths that its own `embed` reads, beside the backbone's. Features are
            cached only while these stay the same.
        rewrites: the backbone's paths that `start_session` or `end_session` may change.
        stored_tables: those that it can take from a weights file.
    """

    default_head: ClassVar[str]
    needs_old_data: ClassVar[bool] = False
    needs_training: ClassVar[bool] = False
    lifelong: ClassVar[bool] = False
    backbone_type: ClassVar[type[Backbone]] = Backbone
    embeds_with: ClassVar[tuple[str, ...]] = ("method",)
    rewrites: ClassVar[tuple[str, ...]] = ()
    stored_tables: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        super().__pydantic_init_subclass__(**keywords)
        if vars(cls).keys() & {"loss", "stage", "stages"} and "needs_training" not in vars(cls):
            cls.needs_training = True

    def check_training(self, training: Training, view: View) -> None:
        """Refuse, with a `UserError`, a new run in which it could not learn."""
        if self.needs_training and not training.epochs:
            raise UserError(
                "train.epochs=0 would leave it untrained. Give it some epochs. To score a backbone "
                "as it is, choose method=prototype. A method of your own that needs no epochs in "
                "the base session must set needs_training = False."
            )

    def begin(self, params: Tree, session: Session) -> Tree:
        """The `method` branch to start the session from."""
        return params["method"]

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        return ()

    def finish(self, params: Tree, session: Session) -> Tree:
        """The `method` branch to keep."""
        return params["method"]

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        """The features that every head enrols and scores, and that stages train on by default."""
        return net(params, images)

    @property
    def has_own_embed(self) -> bool:
        return type(self).embed is not Method.embed

    @property
    def maps_side_by_side(self) -> int:
        """How many of the backbone's maps `embed` joins along the channels."""
        return 1

    def start_session(self, params: Tree, session: Session) -> Tree:
        """All branches before the stages, for a method that must write more than its own."""
        return params | {"method": self.begin(params, session)}

    def end_session(self, params: Tree, session: Session) -> Tree:
        """All branches after the stages."""
        return params | {"method": self.finish(params, session)}

    def keep_rows(self, branch: Tree, kept: Bool[np.ndarray, " C"]) -> Tree:
        """The `method` branch with only these classes, where later sessions read it by class."""
        return branch

    def stages_done_by(self, other: "Method") -> int:
        """How many of its base session's stages a run of `other` spares it, under `init_from`.

        `begin` then finds that run's `method` branch, and the remaining stages follow.
        """
        return 0

    @classmethod
    def fields_for(cls, choice: RecipeChoice, config: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of its section that a recipe sets, given the config so far."""
        return {}
