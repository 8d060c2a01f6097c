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
    @abstractmethod
    def initial(self, session: Session) -> Tree:
        """The parameters that train beside the backbone."""

    @abstractmethod
    def loss(self, params: Tree, batch: Batch) -> tuple[Float[Array, ""], Scalars]: ...

    def stage(self, session: Session) -> Stage:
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
