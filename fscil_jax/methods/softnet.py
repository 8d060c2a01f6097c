"""SoftNet (Kang et al., ICLR 2023): major weights hold the base classes, and minor ones adapt."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fscil_jax.core.options import Fraction, SessionField
from fscil_jax.heads.prototype import with_prototypes
from fscil_jax.interface import Batch, Network, Session, Stage, Tree
from fscil_jax.methods import memory
from fscil_jax.methods.session_tuning import Kernels, SessionTuning, kernels, with_kernels


class SoftNet(SessionTuning):
    """The base session ends by folding each mask into its kernel. The `minor` masks are kept."""

    rewrites = ("backbone",)

    major: Fraction = 0.99
    """The share `c` of each kernel's weights that are major."""
    blocks: PositiveInt = 1
    session_epochs: SessionField[NonNegativeInt] = 6
    session_rate: SessionField[PositiveFloat] = 0.02
    session_scale: SessionField[PositiveFloat] = 1.0

    def begin(self, params: Tree, session: Session) -> Tree:
        if session.index:
            return with_prototypes(params["method"], params, session)
        self.tuned_kernels(params, session)
        rng, found = session.numpy_rng(), unflatten_dict(kernels(params["backbone"]))
        noise = jax.tree.map(lambda kernel: rng.random(kernel.shape, np.float32), found)
        return self.initial(session) | {"scores": jax.tree.map(np.abs, found), "noise": noise}

    def stages(self, params: Tree, session: Session) -> tuple[Stage, ...]:
        def forward(params: Tree, net: Network, batch: Batch) -> Batch:
            return batch.replace(features=net(self._masked(params), jnp.asarray(batch.images)))

        if session.index == 0:
            trainable = "backbone", "method/weights", "method/scores"
            return (replace(self.stage(session), forward=forward, trainable=trainable),)
        examples = memory.rehearsed(params["method"], session)
        minor = flatten_dict(params["method"]["minor"])
        # A step on a weight moves its product with the mask by the mask's square.
        return (self.tuning(params, session, examples, lambda keys, u: u * minor[keys] ** 2, 5e-4),)

    def end_session(self, params: Tree, session: Session) -> Tree:
        branch = params["method"]
        if session.index:
            shots = memory.stored(branch.get("memory", {}), session, session.examples)
            return params | {"method": branch | {"memory": shots}}
        masks, params = self._masks(branch), jax.device_get(self._masked(params))
        minor = {
            keys: jnp.where(masks[keys] < 1, masks[keys], 0)
            for keys in self.tuned_kernels(params, session)
        }
        branch = with_prototypes({"minor": unflatten_dict(minor)}, params, session)
        return params | {"method": branch}

    def keep_rows(self, branch: Tree, kept: np.ndarray) -> Tree:
        return memory.forgetting(super().keep_rows(branch, kept), kept)

    def _masked(self, params: Tree) -> Tree:
        found, masks = kernels(params["backbone"]), self._masks(params["method"])
        return with_kernels(params, {keys: found[keys] * masks[keys] for keys in found})

    def _masks(self, branch: Tree) -> Kernels:
        def mask(scores: Array, noise: Array) -> Array:
            held = jax.lax.stop_gradient(scores)
            major = held >= jnp.quantile(held, 1 - self.major)
            straight_through = scores - held  # It is 0, and has the scores' gradient.
            return jnp.where(major, 1, noise) + straight_through

        return flatten_dict(jax.tree.map(mask, branch["scores"], branch["noise"]))
