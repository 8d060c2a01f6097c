"""FRN (Wertheimer et al., CVPR 2021) as a head: rebuild an image's patches from a class's."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from fscil_jax.backbones import Features
from fscil_jax.interface import Head, Session, Tree, tables


class Frn(Head):
    """A patch `x` leaves the residual `x R`. Each class keeps `R R^T`, in `errors [C, d, d]`."""

    class_tables = ("errors",)

    ridge: PositiveFloat = 1.0
    """The factor `e^a` on the ridge, which is otherwise the class's patches over the channels."""
    gain: PositiveFloat = 1.0
    """The factor `e^b` on the rebuilt patch."""

    @property
    def headline(self) -> str:
        return "residual"

    def enrol(self, params: Tree, session: Session) -> Tree:
        def total(features: Features) -> Tree:
            rows = features.patches.reshape(-1, features.patches.shape[2])
            return {"moments": rows.T @ rows / features.patches.shape[1]}

        def errors(moments: np.ndarray) -> Tree:
            # With patches divided by sqrt(d), both their number and d cancel against the ridge.
            identity = np.eye(len(moments))
            left = identity - self.gain * np.linalg.solve(moments + self.ridge * identity, moments)
            return {"errors": left @ left.T}

        means = tables.class_means(session.features(params), total)
        return tables.appended(params["head"], tables.stacked(errors(**mean) for mean in means))

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        x = features.patches
        return {"residual": -jnp.einsum("bde,cde->bc", x.mT @ x, head["errors"]) / x[0].size}
