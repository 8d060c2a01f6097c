"""What `comp_plus` makes of images: a class is their mean moments, in a whitened space.

docs/composition.md derives it.
"""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from pydantic import Field, NonNegativeFloat, PositiveFloat
from scipy import linalg

from fscil_jax.backbones import Features
from fscil_jax.core.console import warn
from fscil_jax.core.options import HeadField
from fscil_jax.interface import DescriptorHead, Session, Tree, tables
from fscil_jax.scores import moments
from fscil_jax.scores.attribution import Terms
from fscil_jax.scores.estimators import whitening
from fscil_jax.scores.transforms import inverse_norm, normalise, power_transform

_IMAGES_FOR_AXES = 512
_PRIMITIVES = 16
_BETWEEN_WEIGHT_IF_TRAINED = 0.3


class WhitenedHead(DescriptorHead):
    """The base session fixes its `space`. A class has a row of `weights` on an image's descriptor,
    and its whitened mean's length is in `lengths`. Its `primitives` are its typical patches.
    """

    explained = "whitened"
    has_primitives = True
    class_tables: ClassVar[tuple[str, ...]] = ("weights", "lengths", "primitives")

    power: PositiveFloat = 0.8
    """The exponent `alpha` of the patches."""
    axes: HeadField[int] = Field(64, ge=1, le=128)
    """Columns of `A`, at most 128. The size of `W` grows with its fourth power."""
    second_weight: HeadField[PositiveFloat] = 0.5
    """The weight `w` of the second moments."""
    token_weight: HeadField[PositiveFloat] = 2.0
    """The weight of a transformer's class token."""
    between_weight: HeadField[NonNegativeFloat | None] = None
    """The weight `b` of the class means' covariance. By default 0.3, or 0 on a frozen backbone."""
    shrinkage: HeadField[float] = Field(1.0, ge=0.01)
    """Added to the covariance's diagonal, in units of its mean. At least 0.01."""
    borrowing: HeadField[float] = Field(0.9, ge=0, lt=1)
    """How much of a mean's noise is removed where the base classes do not differ. Below 1."""
    calibration: HeadField[float] = Field(0.4, ge=0, lt=1)
    """How much of a noisy mean's extra length is undone. Below 1."""
    centre_patches: HeadField[bool] = True
    """Take from the patches what they all share, unless the backbone is frozen."""
    mirror: HeadField[bool] = True
    """Average each feature map with its mirror image's, where training flips."""
    blend: HeadField[bool] = True
    """Average the maps of the blocks in a ResNet's last stage, unless the backbone is frozen."""

    @property
    def headline(self) -> str:
        return "whitened"

    @property
    def mirrors(self) -> bool:
        return self.mirror

    @property
    def blends_last_stage(self) -> bool:
        return self.blend

    @staticmethod
    def fit_basis(batches: Iterator[Features], *, power: float, axes: int, centred: bool) -> Tree:
        patches = (np.asarray(power_transform(each.patches, power)) for each in batches)
        return moments.fit_frame(patches, axes, centred=centred)

    def basis(self, head: Tree) -> Tree:
        space = head["space"]
        frame = {name: space[name] for name in ("axes", "origin") if name in space}
        return self._basis(frame, token=len(space["centre"]) > _blocks(space["axes"])[1])

    @staticmethod
    def describe(basis: Tree, features: Features) -> Float[Array, "B D"]:
        blocks = [*moments.moments(_patches(basis, features), basis["axes"])]
        if "token" in basis:
            blocks.append(normalise(features.pooled))
        return jnp.concatenate(blocks, axis=1)

    def enrol(self, params: Tree, session: Session) -> Tree:
        head, base = params["head"], session.index == 0
        if base:
            sample = session.examples[:: -(-len(session.examples) // _IMAGES_FOR_AXES)]
            centred = self.centre_patches and bool(session.layers)
            frame = session.fit_basis(
                params, sample, power=self.power, axes=self.axes, centred=centred
            )
            basis = self._basis(frame, token=session.backbone.has_class_token)
        else:
            basis = self.basis(head)
        described = (
            (self._balanced(rows, basis["axes"]), labels)
            for rows, labels in session.descriptors(params, basis)
        )
        classes = whitening.summarise(described, np.unique(session.examples.labels), spread=base)
        if base:
            fitted = whitening.fit(classes, self.shrinkage, self._between_weight(session))
            head = {"space": fitted | frame}
        rows = self._rows(head, classes.means, classes.counts)
        if not base and "lengths" not in head:  # An earlier release made this head.
            del rows["lengths"]
        return tables.appended(head, rows)

    def merged(self, pair: Tree, counts: np.ndarray) -> Tree:
        if "lengths" not in pair:
            warn("An earlier release made this head, so the class's old mean is only estimated.")
        mean = tables.mean_row(self.means(pair, counts), counts)
        rows = self._rows(pair, mean[None], counts.sum(keepdims=True))
        return {name: rows[name][0] for name in rows.keys() & pair.keys()}

    def means(self, head: Tree, counts: np.ndarray) -> Float[np.ndarray, "C D"]:
        """The mean descriptors of its classes, which were enrolled from so many images."""
        space = head["space"]
        lengths = head.get("lengths", np.sqrt(space["signal"] + space["noise"] / counts))
        return _means(head, lengths, self._trust(space, counts))

    def upgraded(self, head: Tree) -> Tree:
        """Earlier releases kept the weights' eigenvectors as primitives, which are not parts."""
        if "signs" not in head:
            return head
        ones = np.ones(len(head["weights"]), np.float32)
        means = _means(head, head.get("lengths", np.sqrt(head["space"]["signal"]) * ones), ones)
        current = {name: rows for name, rows in head.items() if name not in ("signs", "usual")}
        return current | {"primitives": _parts(head, means)}

    def scores_of(self, head: Tree, descriptors: Float[Array, "B D"]) -> dict[str, Array]:
        offsets, shrink = self._placed(head["space"], descriptors)
        return {"whitened": shrink[:, None] * jnp.matmul(offsets, head["weights"].T)}

    def contributions(self, head: Tree, features: Features) -> Terms:
        return self.terms(head, features, 0)

    def terms(self, head: Tree, features: Features, added: Float[ArrayLike, "#B #C"]) -> Terms:
        """Those of the score with something `added` that has no place in the image."""
        space, basis = head["space"], self.basis(head)
        patches, weights = _patches(basis, features), head["weights"]
        offsets, shrink = self._placed(space, self.describe(basis, features))
        first, second, _ = jnp.split(weights, _blocks(space["axes"]), axis=1)
        placed = moments.by_patch(patches, first, self.second_weight * second, space["axes"])
        # The centre and a class token have no place in the image, so all patches share them.
        placeless = jnp.matmul(offsets, weights.T, precision="highest") - placed.sum(axis=2)
        shared = (placeless * shrink[:, None] + added) / patches.shape[1]
        terms = placed * shrink[:, None, None] + shared[..., None]
        likeness = jnp.einsum("bnd,ckd->bcnk", patches, head["primitives"], precision="highest")
        return terms[..., None] * jax.nn.one_hot(likeness.argmax(axis=3), likeness.shape[3])

    def _basis(self, frame: Tree, *, token: bool) -> Tree:
        basis = frame | {"power": np.array(self.power, np.float32)}
        return basis | {"token": np.array(True)} if token else basis

    def _balanced(self, descriptors: moments.Rows, axes: moments.Axes) -> moments.Rows:
        weights = np.ones((1, descriptors.shape[1]), np.float32)
        second, token = _blocks(axes)
        weights[:, second:token], weights[:, token:] = self.second_weight, self.token_weight
        return descriptors * weights

    def _placed(
        self, space: Tree, descriptors: Float[Array, "B D"]
    ) -> tuple[Float[Array, "B D"], Float[Array, " B"]]:
        """Each image's offset from the centre, and the inverse of its whitened length."""
        offsets = self._balanced(descriptors, space["axes"]) - space["centre"][None]
        whitened = jnp.einsum("bd,ed->be", offsets, space["whitening"], precision="highest")
        return offsets, inverse_norm(jnp.square(whitened).sum(axis=1))

    def _rows(self, head: Tree, means: Float[np.ndarray, "C D"], counts: np.ndarray) -> Tree:
        space = head["space"]
        whitened = (means - space["centre"]) @ space["whitening"].T
        denoised = whitening.scaled_outside(space, whitened, self._trust(space, counts))
        # Noise lengthens the mean of a few shots, and so lowers all of its cosines.
        kept = 1 - self.calibration * whitening.noise_share(space, counts)
        lengths = np.sqrt(kept * np.square(denoised).sum(axis=1)).clip(1e-12)
        return {
            "weights": (denoised / lengths[:, None]).astype(np.float32) @ space["whitening"],
            "lengths": np.linalg.norm(whitened, axis=1).astype(np.float32),
            "primitives": _parts(head, means),
        }

    def _trust(self, space: Tree, counts: np.ndarray) -> Float[np.ndarray, " C"]:
        """How much of a mean to keep, in the directions in which the base classes do not differ."""
        return 1 - self.borrowing * whitening.noise_share(space, counts)

    def _between_weight(self, session: Session) -> float:
        if self.between_weight is not None:
            return self.between_weight
        # Only training on the base classes sets them further apart than novel ones will be.
        return _BETWEEN_WEIGHT_IF_TRAINED if session.layers else 0


def _patches(basis: Tree, features: Features) -> moments.Patches:
    patches = power_transform(features.patches, basis["power"])
    return patches - basis["origin"][None, None] if "origin" in basis else patches


def _means(head: Tree, lengths: np.ndarray, trust: np.ndarray) -> Float[np.ndarray, "C D"]:
    """The mean descriptors that the head's weights were made from."""
    space = head["space"]
    solve = partial(linalg.solve_triangular, space["whitening"], lower=True)
    directions = whitening.scaled_outside(space, solve(head["weights"].T, trans="T").T, 1 / trust)
    return solve((lengths[:, None] * np.asarray(normalise(directions))).T).T + space["centre"]


def _parts(head: Tree, means: Float[np.ndarray, "C D"]) -> Float[np.ndarray, "C N d"]:
    axes = head["space"]["axes"]
    first, second, _ = np.split(means, _blocks(axes), axis=1)
    count = head["primitives"].shape[1] if "primitives" in head else _PRIMITIVES
    return moments.parts(first, second, axes, count)


def _blocks(axes: moments.Axes) -> tuple[int, int]:
    """Where a descriptor's second moments start, and where its class token does, if it has one."""
    d, k = np.shape(axes)
    return d, d + k * (k + 1) // 2
