"""Padding the tables of a head that names none, where that provably changes no score.

A trial on some images would prove nothing: a score may depend on a rival class only now and then.
So `scores` is traced with and without the padding, and the two programs are compared. They must
differ only in the length of an axis, along which no operation combines, moves or drops anything.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from fscil_jax.backbones import Features
from fscil_jax.interface import Tree, tables

# Each of these treats the places along an axis separately, if that axis is whole in its result.
_SEPARATE = frozenset(
    """
    abs add and argmax argmin broadcast_in_dim clamp concatenate convert_element_type copy cos div
    dot_general eq erf exp expm1 ge gt integer_pow iota is_finite le log log1p logistic lt max min
    mul ne neg not or pow reduce_max reduce_min reduce_prod reduce_sum reshape rsqrt select_n sign
    sin slice sqrt square squeeze stop_gradient sub tanh transpose
    """.split()  # noqa: SIM905
)
_CALLS = frozenset(("jit", "custom_jvp_call", "custom_vjp_call"))
_SIZES = frozenset(("shape", "new_sizes", "limit_indices"))


def if_harmless(
    scores: Callable[[Tree, Features], Tree],
    branch: Tree,
    features: Features,
    rows_for: Callable[[int], int],
) -> tuple[Tree, int | None]:
    """The branch padded to `rows_for(classes)`, and that number of classes; or itself, and None."""
    with suppress(Exception):  # Tracing fails on longer arrays, or the real call will say why.
        exact = jax.make_jaxpr(scores)(branch, features)
        (classes,) = {result.shape[1] for result in exact.out_avals}
        rows = rows_for(classes)
        longer = jax.tree.map(
            lambda x: tables.padded(x, rows) if np.shape(x)[:1] == (classes,) else x, branch
        )
        if _alike(exact, jax.make_jaxpr(scores)(longer, features), (classes, rows)):
            return longer, classes
    return branch, None


def _alike(exact: Any, padded: Any, sizes: tuple[int, int]) -> bool:
    """Whether two programs do the same for each class."""
    if isinstance(exact, ClosedJaxpr):
        constants = zip(exact.consts, padded.consts, strict=True)
        if not all(np.array_equal(*pair) for pair in constants):
            return False
    exact, padded = (each if isinstance(each, Jaxpr) else each.jaxpr for each in (exact, padded))
    steps = zip(exact.eqns, padded.eqns, strict=True)
    return _wiring(exact) == _wiring(padded) and all(_separate(*pair, sizes) for pair in steps)


def _wiring(program: Jaxpr) -> list[Any]:
    """Its operations, and where each takes its arguments from."""
    made = (result for step in program.eqns for result in step.outvars)
    numbers = {v: n for n, v in enumerate((*program.constvars, *program.invars, *made))}

    def sources(values: Any) -> list[Any]:
        return [str(v.val) if isinstance(v, Literal) else numbers[v] for v in values]

    return [
        *((s.primitive.name, sources(s.invars)) for s in program.eqns),
        sources(program.outvars),
    ]


def _separate(exact: Any, padded: Any, sizes: tuple[int, int]) -> bool:
    name = exact.primitive.name
    if name in _CALLS:
        inner = (step.params.get("jaxpr") or step.params["call_jaxpr"] for step in (exact, padded))
        return _alike(next(inner), next(inner), sizes)
    values = list(
        zip((*exact.invars, *exact.outvars), (*padded.invars, *padded.outvars), strict=True)
    )
    shapes = [list(zip(a.aval.shape, b.aval.shape, strict=True)) for a, b in values]
    grown = [[pair for pair in shape if pair[0] != pair[1]] for shape in shapes]
    if not any(grown):
        return exact.params == padded.params
    if any(exact.params[key] != padded.params[key] for key in exact.params.keys() - _SIZES):
        return False
    if name not in _SEPARATE or not grown[-1] or any(each not in ([], [sizes]) for each in grown):
        return False
    if name == "reshape":  # The axes before the classes' must still hold as much.
        before = [math.prod(size for size, _ in each[: each.index(sizes)]) for each in shapes]
        return len(set(before)) == 1 and not exact.params["dimensions"]
    return True
