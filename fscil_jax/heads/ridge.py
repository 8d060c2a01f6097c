"""Ridge regression from a fixed expansion of the pooled feature to one-hot labels."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import PositiveFloat
from scipy import linalg

from fscil_jax.backbones import Features
from fscil_jax.core.errors import UserError
from fscil_jax.core.options import HeadField
from fscil_jax.interface import Head, Session, Tree

Pooled = Float[np.ndarray, "k d"]
Labels = Int[np.ndarray, " k"]
Square = Float[np.ndarray, "width width"]
Weights = Float[np.ndarray, "width C"]

_RIDGES = 10.0 ** np.arange(8, -9, -1)
_ROWS_AT_ONCE = 1024


class RidgeHead(Head):
    """Its branch is its expansion's arrays, the `weights`, and the `inverse` of `H^T H + ridge I`.

    With the inverse kept, a session is an update of low rank instead of a new solve.
    """

    reads = ("pooled",)
    class_tables = ("weights",)
    class_axis = 1

    ridge: PositiveFloat | None = None
    """By default it is chosen on held-out base images."""
    session_weight: HeadField[PositiveFloat | None] = None
    """The weight of a novel image, where a base image's is 1. None makes each novel class weigh as
    much as the average base class."""

    @abstractmethod
    def expansion(self, pooled: Pooled, rng: np.random.Generator) -> Tree:
        """What `expanded` needs, given the base images."""

    @abstractmethod
    def expanded(self, head: Tree, pooled: Any) -> Any:
        """`[k, d]` to `[k, width]`, as the same kind of array."""

    @property
    def headline(self) -> str:
        return "ridge"

    def enrol(self, params: Tree, session: Session) -> Tree:
        pooled, labels = session.pooled(params), session.examples.labels
        if session.index == 0:
            return self._base(pooled, labels, session)
        head = params["head"]
        inverse = head["inverse"]
        weights = np.pad(head["weights"], [(0, 0), (0, session.new_classes)])
        of_class = self._image_weights(head, labels)
        for h, targets in self._blocks(head, pooled, labels, weights.shape[1]):
            # Woodbury's identity.
            reach = h @ inverse
            core = (reach @ h.T).astype(np.float64) + np.diag(1 / (targets @ of_class))
            gain = np.linalg.solve(core, reach).T.astype(np.float32)
            weights = weights + gain @ (targets - h @ weights)
            inverse = inverse - gain @ reach
        return head | {"inverse": inverse, "weights": weights}

    def scores(self, head: Tree, features: Features) -> dict[str, Float[Array, "B C"]]:
        return {"ridge": self.expanded(head, features.pooled) @ head["weights"]}

    def keep_classes(self, head: Tree, kept: np.ndarray) -> Tree:
        return head | {"weights": head["weights"][:, kept]}

    def _image_weights(self, head: Tree, labels: Labels) -> Float[np.ndarray, " C"]:
        """By class, the weight of each of this session's images."""
        counts = np.bincount(labels).clip(1)
        if self.session_weight:
            return np.full(len(counts), self.session_weight)
        if "class_size" not in head:
            raise UserError("An earlier release made this head, so set its session_weight to 1.")
        return head["class_size"] / counts

    def _base(self, pooled: Pooled, labels: Labels, session: Session) -> Tree:
        rng = session.numpy_rng()
        fixed = self.expansion(pooled, rng)
        width = self.expanded(fixed, pooled[:1]).shape[1]
        gram, sums = np.zeros((width, width)), np.zeros((width, session.new_classes))

        def blocks(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            return self._blocks(fixed, pooled[rows], labels[rows], session.new_classes)

        def add(rows: np.ndarray) -> None:
            for h, targets in blocks(rows):
                gram[:] += h.T @ h
                sums[:] += h.T @ targets

        held, kept = np.split(rng.permutation(len(labels)), [max(1, len(labels) // 5)])
        add(kept)
        ridge = self.ridge or _best_ridge(gram, sums, list(blocks(held)))
        add(held)
        if self.ridge and ridge < _least_ridge(gram):
            raise UserError(
                f"{type(self).__name__.lower()}.ridge = {ridge:g} is lost to rounding beside these "
                "features. Leave it at "
                f"None, or choose at least {10 ** np.ceil(np.log10(_least_ridge(gram))):g}."
            )
        upper, _ = linalg.lapack.dpotri(_factor(gram, ridge), overwrite_c=True)
        inverse = upper + np.triu(upper, 1).T
        fitted = {"inverse": inverse, "weights": inverse @ sums, "ridge": np.float32(ridge)}
        fitted["class_size"] = np.float32(len(labels) / session.new_classes)
        return fixed | {k: v.astype(np.float32) for k, v in fitted.items()}

    def _blocks(
        self, head: Tree, pooled: Pooled, labels: Labels, classes: int
    ) -> Iterator[tuple[Float[np.ndarray, "rows width"], Float[np.ndarray, "rows C"]]]:
        """The expanded features and their one-hot targets."""
        for start in range(0, len(labels), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            targets = labels[rows, None] == np.arange(classes)
            yield self.expanded(head, pooled[rows]), targets.astype(np.float32)


def _best_ridge(gram: Square, sums: Weights, held: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """Going down by powers of ten, the last that lowers the held-out squared error."""
    best, least = _RIDGES[0], np.inf
    for ridge in _RIDGES[_least_ridge(gram) <= _RIDGES]:
        weights = linalg.cho_solve((_factor(gram, ridge), False), sums).astype(np.float32)
        error = sum(np.square(h @ weights - targets).sum(dtype=float) for h, targets in held)
        if error > least:
            break
        best, least = ridge, error
    return best


def _least_ridge(gram: Square) -> float:
    """Safely above the eigenvalues that float32 products leave in a singular `gram`."""
    return 1e-6 * gram.trace() / len(gram) ** 0.5


def _factor(gram: Square, ridge: float) -> Square:
    total = gram.copy()
    total.flat[:: len(gram) + 1] += ridge
    return linalg.cholesky(total.T, overwrite_a=True)  # LAPACK overwrites only Fortran's order.
