"""Methods that are one loss, minimised in the base session. Their heads do the rest."""

from abc import abstractmethod

from jaxtyping import Array, Float

from fscil_jax.core.registry import REGISTRY, wrong_signature
from fscil_jax.core.trees import Tree
from fscil_jax.interface.batch import Batch
from fscil_jax.interface.method import Method
from fscil_jax.interface.session import Session
from fscil_jax.interface.stage import Scalars, Stage


@REGISTRY.base_class(
    "method", lambda part: wrong_signature(part, BaseOnly, "initial", "loss", "stage")
)
class BaseOnly(Method):
    """A method with one stage, in the base session. Define `initial` and `loss`."""

    @abstractmethod
    def initial(self, session: Session) -> Tree:
        """Give the `method` branch that trains beside the backbone."""

    @abstractmethod
    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]:
        """Give the loss of one device's batch, and a dict of scalars to plot."""

    def stage(self, session: Session) -> Stage:
        """Give the stage, which trains `"backbone"` and `"method"` under the config's `train`.

        To change it, apply `dataclasses.replace` to `super().stage(session)`.
        """
        return Stage(
            loss=self.loss,
            trainable=("backbone", "method"),
            examples=session.examples,
            training=session.training,
        )

    def begin(self, params: Tree, session: Session) -> Tree:
        stored = params["method"]  # In the base session, only what a weights file has brought.
        return stored if session.index or stored else self.initial(session)

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        return () if session.index else (self.stage(session),)
