"""Several steps as one program, so that an accelerator waits for neither the host nor launches."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from fscil_jax.interface import Scalars
from fscil_jax.training.partition import Leaves
from fscil_jax.training.step import Inputs, State, Step

STEPS_TOGETHER = 10  # On a CPU it is one: a convolution's gradient is far slower inside a loop.
_SMALL_LEAF = 2**16  # Elements. Up to here, launching an update takes longer than making it.


class Group(NamedTuple):
    """The inputs of consecutive steps. A stage's last group is filled up with some not `wanted`."""

    inputs: Inputs
    wanted: Bool[Array, " steps"]


@struct.dataclass
class Terms:
    """All that a group's steps report, as one array and so one read."""

    names: tuple[str, ...] = struct.field(pytree_node=False)
    values: Float[Array, "steps names"]

    @classmethod
    def of(cls, terms: Scalars) -> "Terms":
        """One step's row."""
        row = [jnp.asarray(term, jnp.float32).reshape(()) for term in terms.values()]
        return cls(tuple(terms), jnp.stack(row))


Dispatch = Callable[[State, Leaves, Group], tuple[State, Terms]]


def together(step: Step) -> Dispatch:
    def dispatch(state: State, frozen: Leaves, group: Group) -> tuple[State, Terms]:
        if len(group.wanted) == 1:
            state, terms = step(state, frozen, jax.tree.map(lambda x: x[0], group.inputs))
            return state, jax.tree.map(lambda row: row[None], Terms.of(terms))
        packed, unpack = _packed(state)

        def one(before: Any, own: Group) -> tuple[Any, Terms]:
            state, terms = step(unpack(before), frozen, own.inputs)
            return optax.tree.where(own.wanted, _packed(state)[0], before), Terms.of(terms)

        packed, rows = jax.lax.scan(one, packed, group)
        return unpack(packed), rows

    return dispatch


def grouped(batches: Iterator[Inputs], size: int) -> Iterator[tuple[Group, int]]:
    """Each group, divided among the devices as the batches are, and how many steps it wants."""
    while some := list(islice(batches, size)):
        filled = some + some[-1:] * (size - len(some))
        inputs = jax.tree.map(lambda *parts: np.stack(parts, axis=1), *filled)
        wanted: Any = np.tile(np.arange(size) < len(some), (len(inputs.stop), 1))
        yield Group(inputs, wanted), len(some)


def _packed(state: State) -> tuple[Any, Callable[[Any], State]]:
    """With the small leaves in one vector, XLA updates them all in a few kernels."""
    leaves, structure = jax.tree.flatten(state)
    is_small = [leaf.dtype == jnp.float32 and leaf.size <= _SMALL_LEAF for leaf in leaves]
    small, large = (
        {place: leaf for place, leaf in enumerate(leaves) if is_small[place] == kind}
        for kind in (True, False)
    )
    # cuDNN takes a kernel, and gives its gradient, with the output channels first.
    vector, unravel = ravel_pytree(_kernels_turned(small, -1, 0))

    def unpack(packed: Any) -> State:
        found = _kernels_turned(unravel(packed[0]), 0, -1) | packed[1]
        return jax.tree.unflatten(structure, [found[place] for place in range(len(leaves))])

    return (vector, large), unpack


def _kernels_turned(leaves: dict[int, Array], source: int, destination: int) -> dict[int, Array]:
    return jax.tree.map(
        lambda x: jnp.moveaxis(x, source, destination) if x.ndim == 4 else x, leaves
    )
