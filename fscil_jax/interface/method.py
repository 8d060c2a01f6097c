"""What trains the backbone."""

from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool

from fscil_jax.backbones import Backbone, Features, Images
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Options
from fscil_jax.core.registry import REGISTRY, wrong_signature
from fscil_jax.core.trees import Tree
from fscil_jax.data.views import View
from fscil_jax.interface.network import Network
from fscil_jax.interface.optimisers import Training
from fscil_jax.interface.session import Session
from fscil_jax.interface.stage import Stage


def _breach(part: type["Method"]) -> str | None:
    if not hasattr(part, "default_head") and "default_head" not in part.model_fields:
        return f'{part.__name__} must name its head, as in default_head = "prototype"'
    if part.stages is Method.stages and callable(getattr(part, "stage", None)):
        return f"{part.__name__} must define stages, as only BaseOnly calls stage"
    hooks = "begin", "stages", "finish", "start_session", "end_session", "embed"
    return wrong_signature(part, Method, *hooks)


@REGISTRY.base_class("method", _breach)
class Method(Options):
    """A method trains the backbone. Each session runs `begin`, the `stages`, then `finish`.

    Only `default_head` is required. By default nothing trains, and the `method` branch stays as it
    is.

    Attributes:
        default_head: The name of its head. A class that is also a `Head` may name itself.
        needs_old_data: If true, it gets `Session.earlier`, and so cannot add classes to a loaded
            run.
        needs_training: If true, it is refused without epochs, and recipes give it 20 on a frozen
            backbone. It is true of a class that defines `loss`, `stage` or `stages`, unless that
            class says otherwise.
        lifelong: If true, it trains the backbone after the base session, and recipes give it the
            backbone of `fsc`.
        backbone_type: The class that its backbone must be of. Another is refused before the run
            starts.
        embeds_with: The paths that its own `embed` reads beside the backbone. On a frozen backbone,
            features are cached while no stage changes these.
        rewrites: The backbone's paths that `start_session` or `end_session` change. The conformance
            test allows them to move, and all hosts take host 0's.
        stored_tables: The tables that it can take from a weights file.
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
        """Raise a `UserError` for a new run in which it could not learn."""
        if self.needs_training and not training.epochs:
            raise UserError(
                "train.epochs=0 would leave it untrained. Give it some epochs. To score a backbone "
                "as it is, choose method=prototype. A method of your own that needs no epochs in "
                "the base session must set needs_training = False."
            )

    def begin(self, params: Tree, session: Session) -> Tree:
        """Give the `method` branch to start from. It is empty before the base session."""
        return params["method"]

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        """Give a tuple of the stages to run, which may be empty.

        During them `params["head"]` has only the old classes, while the labels go up to the last
        new one. This tunes the last block on each later session's shots:

        ```python
        def stages(self, params, session):
            if session.index == 0:
                return super().stages(params, session)
            stage = Stage(
                loss=self.session_loss,
                trainable=tuple(f"backbone/{name}" for name in session.last_layers(1)),
                examples=session.examples,
                training=session.training.steady(epochs=5, batch_size=8, learning_rate=0.001),
                update_statistics=False,
            )
            return (stage,)
        ```
        """
        return ()

    def finish(self, params: Tree, session: Session) -> Tree:
        """Give the `method` branch to keep."""
        return params["method"]

    def embed(self, params: Tree, net: Network, images: Images) -> Features:
        """Give the `Features` of normalised images.

        This is the one path of inference: every head enrols and scores these features, and stages
        train on them by default. Override it for adapters, prompts or averaged views.
        """
        return net(params, images)

    @property
    def has_own_embed(self) -> bool:
        return type(self).embed is not Method.embed

    @property
    def maps_side_by_side(self) -> int:
        """This counts the maps that `embed` joins along the channels. Caches are sized by it."""
        return 1

    def start_session(self, params: Tree, session: Session) -> Tree:
        """Give all four branches to start from. Override this instead of `begin` to write more."""
        return params | {"method": self.begin(params, session)}

    def end_session(self, params: Tree, session: Session) -> Tree:
        """Give all four branches to keep, as when folding an adapter in. It replaces `finish`."""
        return params | {"method": self.finish(params, session)}

    def keep_rows(self, branch: Tree, kept: Bool[np.ndarray, " C"]) -> Tree:
        """Give the `method` branch with only the classes that `kept` marks.

        Define it if later sessions read that branch by class.
        """
        return branch

    def stages_done_by(self, other: "Method") -> int:
        """Say how many base stages `init_from` may skip, given a run of the `other` method.

        `begin` then finds that run's `method` branch, and the remaining stages follow.
        """
        return 0
