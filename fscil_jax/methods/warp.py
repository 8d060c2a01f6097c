"""WaRP (Kim et al., ICLR 2023): in a rotated basis, tune only the weights that matter least."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from fscil_jax.backbones import Images
from fscil_jax.core.options import Fraction
from fscil_jax.heads.prototype import PrototypeHead, with_prototypes
from fscil_jax.interface import Batch, Head, Method, Network, Session, Stage, Tree
from fscil_jax.methods.session_tuning import Kernels, SessionTuning, with_kernels

IMAGES_FOR_BASES, BASE_BATCH = 2560, 60


class Warp(SessionTuning, PrototypeHead):
    """A flattened kernel is `U A`. It keeps the `bases` U, and which entries of A are `free`."""

    default_head = "warp"
    stands_alone = False
    needs_training = False  # It can begin from trained weights.

    frozen_share: Fraction = 0.1
    """The share of the entries, by importance, that each session freezes."""

    def stages_done_by(self, other: Method) -> int:
        """It can begin from any backbone that the base classes have trained.

        That includes its own with other fields, since none of them acts on that training.
        """
        return int(not other.has_own_embed)

    def begin(self, params: Tree, session: Session) -> Tree:
        self.tuned_kernels(params, session)
        if session.index == 0:
            return self.initial(session)
        return with_prototypes(params["method"], params, session)

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        if session.index == 0:
            return (self.stage(session),)
        bases, free = (flatten_dict(params["method"][name]) for name in ("bases", "free"))

        def allowed(keys: tuple[str, ...], update: Array) -> Array:
            kept = free[keys] * rotated(update, bases[keys])
            return jnp.matmul(bases[keys], kept, precision="highest").reshape(update.shape)

        return (self.tuning(params, session, session.examples, allowed, weight_decay=0),)

    def finish(self, params: Tree, session: Session) -> Tree:
        tuned, examples = self.tuned_kernels(params, session), session.examples
        if session.index == 0:
            some = examples[session.numpy_rng().permutation(len(examples))[:IMAGES_FOR_BASES]]
            moments = session.summed(partial(input_moments, tuned), params, some, BASE_BATCH)
            bases = jax.tree.map(lambda moment: np.linalg.eigh(moment)[1], moments)
            params = params | {"method": with_prototypes({"bases": bases}, params, session)}
        branch = params["method"]

        def slopes(params: Tree, net: Network, images: Images, labels: Array) -> Tree:
            def loss(some: Kernels) -> Array:
                return self.session_loss(
                    params, Batch(net(with_kernels(params, some), images), labels)
                )[0]

            gradients = unflatten_dict(jax.grad(loss)(self.tuned_kernels(params, session)))
            return jax.tree.map(
                lambda g, u: abs(rotated(g, u)), gradients, params["method"]["bases"]
            )

        # As in the release, base batches follow the labels' order, so a class's slopes add up.
        importance = session.summed(slopes, params, examples, 1 if session.index else BASE_BATCH)
        least = np.quantile(
            np.concatenate([x.ravel() for x in jax.tree.leaves(importance)]), 1 - self.frozen_share
        )
        free = jax.tree.map(lambda x: x <= least, importance)
        return branch | {"free": jax.tree.map(np.logical_and, free, branch.get("free", free))}

    def enrol(self, params: Tree, session: Session) -> Tree:
        """The prototypes that the shots were tuned towards, and not the tuned shots' means."""
        if session.index == 0:  # Calibration enrols only some of its images.
            return super().enrol(params, session)
        return {"prototypes": params["method"]["prototypes"]}

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        """It refuses, as the backbone that made a prototype is gone."""
        return Head.merged(self, pair, counts)


def rotated(
    kernel: Float[Array, "h w inputs outputs"], basis: Float[Array, "p p"]
) -> Float[Array, "p outputs"]:
    return jnp.matmul(basis.T, kernel.reshape(len(basis), -1), precision="highest")


def input_moments(tuned: Kernels, params: Tree, net: Network, images: Images, _: Array) -> Tree:
    """For each kernel, the sum of `p p^T` over the windows `p` that it is applied to."""
    owners, moments = {"/".join(keys[:-1]): keys for keys in tuned}, {}

    def noting(path: str, call: Callable[[Array], Array], x: Array) -> Array:
        y = call(x)
        if keys := owners.get(path):
            size, stride = len(tuned[keys]), round(x.shape[1] / y.shape[1])
            padded = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
            taps = [
                padded[:, i::stride, j::stride][:, : y.shape[1], : y.shape[2]]
                for i, j in np.ndindex(size, size)
            ]
            windows = jnp.concatenate(taps, axis=3)
            moments[keys] = jnp.einsum("bhwp,bhwq->pq", windows, windows)
        return y

    with net.wrapping(noting):
        net(params, images)
    return unflatten_dict(moments)
