"""How many training images a second one core delivers, with no model to feed."""

import io
import os
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks import stand_ins
from benchmarks.measuring import isolated, milliseconds, peak_megabytes, print_header, print_row
from fscil_jax.data.augment import Transform, augmentations
from fscil_jax.data.cache import RowCache
from fscil_jax.data.dataset import Examples
from fscil_jax.data.order import Order
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View

_MINI = {"size": 84, "fit": "stretch_crop", "augment": "crop_flip"}
_CUB = {"size": 224, "fit": "crop", "augment": "crop_flip"}
_POLICY = augmentations("autoaugment", autoaugment={"policy": "imagenet"})
_SAVC = (augmentations(), *[augmentations("colour_jitter", "greyscale")] * 6)
# Each with the steps to time, and an augmentation for each view of an image.
VIEWS: dict[str, tuple[dict[str, Any], int, tuple[Transform, ...]]] = {
    "CIFAR-100": ({"size": 32}, 2000, ()),
    "CIFAR-100, FACT": ({"size": 32}, 30, (augmentations("autoaugment", "cutout"),)),
    "CIFAR-100, SAVC": ({"size": 32}, 5, _SAVC),
    "miniImageNet": (_MINI, 10, ()),
    "miniImageNet, `view.crop_from=128`": (_MINI | {"crop_from": 128}, 50, ()),
    "miniImageNet, FACT": (_MINI, 5, (_POLICY,)),
    "miniImageNet, SAVC": (_MINI, 1, _SAVC),
    "CUB-200": (_CUB, 10, ()),
    "CUB-200, `view.crop_from=256`": (_CUB | {"crop_from": 256}, 30, ()),
    "CUB-200, SAVC": (_CUB, 1, _SAVC),
}


def deliver(name: str, count: int) -> tuple[float, float]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    fields, steps, transforms = VIEWS[name]
    view, views = View.model_validate(fields), len(transforms) or 1
    loader, examples = Loader(view), stand_ins.examples(count, 60, view.size)
    if view.size == 32:
        examples = loader.preload(examples, RowCache(2**30))
    order = Order(count, 128, seed=0, views=views)
    for _ in loader.training_batches(examples, order, range(1), slice(None), transforms):
        pass  # Imports and the first call are not timed.
    batches = loader.training_batches(examples, order, range(steps), slice(None), transforms)
    if view.crop_from:  # Nor is decoding the copy to crop from.
        next(batches)
    began = time.process_time()
    images = sum(len(labels) for _, labels in batches) / views
    return images / (time.process_time() - began), peak_megabytes()


def phone_photo() -> None:
    """A 12-megapixel JPEG to its test view, and how much quick decoding changes that view."""
    stand_ins.photo(4000, 3000).save(file := io.BytesIO(), "JPEG", quality=90)
    examples, views = Examples.of(stand_ins.Repeated(file.getvalue()), [0], [""]), []
    print_header("`view.quick_decoding`", "ms", "Mean change, of 255")
    for quick in (False, True):
        loader = Loader(View(size=224, fit="crop", augment="none", quick_decoding=quick))
        views.append(loader.keep(examples).astype(float))
        spent = milliseconds(partial(loader.keep, examples))
        print_row([quick, spent, float(np.abs(views[-1] - views[0]).mean())])


if __name__ == "__main__":
    print_header("View", "Images a second", "Memory (MB)")
    for name in VIEWS:
        print_row([name, *isolated(deliver, name, 1000)])
    print()
    phone_photo()
