"""Images and classes as a caller gives them."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.images import ImageLike
from fscil_jax.data.sources.entries import canonical
from fscil_jax.data.sources.tree import images_below

Images = ImageLike | Iterable[ImageLike]


def by_class(
    given: Mapping[str, Images], caller: str, *, needs_images: bool = True
) -> dict[str, list[ImageLike]]:
    if not isinstance(given, Mapping) or not given:
        raise UserError(f'{caller} needs names and their images, as in {{"heron": images}}.')
    listed: dict[str, list[ImageLike]] = {}
    for name, images in given.items():
        if (name := class_name(name)) in listed:
            raise UserError(f"The class {name!r} is already known. Leave it out, or rename it.")
        listed[name] = _listed(images)
        if needs_images and not listed[name]:
            raise UserError(f"The class {name!r} has no images.")
    return listed


def class_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"A class's name must be text, not {name!r}.")
    return canonical(name)


def known_as(name: str, known: Collection[str]) -> str | None:
    """The known class that `name` means, with or without the folders that enclosed it."""
    if (name := class_name(name)) in known:
        return name
    matches = [other for other in known if other.endswith(f"/{name}")]
    if len(matches) > 1:
        raise UserError(f"{name!r} could be {matches[0]!r} or {matches[1]!r}. Give its whole name.")
    return matches[0] if matches else None


def labelled(groups: Iterable[Sequence[ImageLike]], labels: Iterable[int]) -> Examples:
    pairs = [(image, label) for some, label in zip(groups, labels, strict=True) for image in some]
    items = [image for image, _ in pairs]
    ids = [os.fspath(i) if isinstance(i, str | os.PathLike) else "(in memory)" for i in items]
    return Examples.of(Listed(items), [label for _, label in pairs], ids)


def unlabelled(images: Images) -> Examples:
    return labelled([_listed(images)], [0])


def _listed(images: Images) -> list[ImageLike]:
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        return list(images_below(Path(images)))
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if hasattr(images, "ndim"):
        array = np.asarray(images)
        single = array.ndim < 3 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
        if array.ndim == 3 and len(array) == 3 and not single:
            raise UserError(
                f"An array of shape {list(array.shape)} could be one image with its channels "
                "first. Put the channels last, or pass a list of grey images."
            )
        return [array] if single and array.dtype.kind not in "OU" else list(array)
    if not isinstance(images, Iterable) or isinstance(images, bytes | Mapping):
        raise UserError(
            f"Images are paths, PIL images or uint8 arrays, not {type(images).__name__}."
        )
    return list(images)
