"""How many training images a second one core delivers, with no model to feed."""

import io
import os
import time
from functools import partial

import numpy as np

from benchmarks import stand_ins
from benchmarks.measuring import isolated, milliseconds, peak_megabytes, print_header, print_row
from fscil_jax.data.cache import RowCache
from fscil_jax.data.dataset import Examples
from fscil_jax.data.order import Order
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View

_MINI = {"size": 84, "fit": "stretch_crop", "augment": "crop_flip"}
_CUB = {"size": 224, "fit": "crop", "augment": "crop_flip"}
VIEWS = {  # With the steps to time.
    "CIFAR-100": ({"size": 32}, 2000),
    "miniImageNet": (_MINI, 10),
    "miniImageNet, `view.crop_from=128`": (_MINI | {"crop_from": 128}, 50),
    "CUB-200": (_CUB, 10),
    "CUB-200, `view.crop_from=256`": (_CUB | {"crop_from": 256}, 30),
}


def deliver(name: str, count: int) -> tuple[float, float]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    view, steps = View.model_validate(VIEWS[name][0]), VIEWS[name][1]
    loader, examples = Loader(view), stand_ins.examples(count, 60, view.size)
    if view.size == 32:
        examples = loader.preload(examples, RowCache(2**30))
    batches = loader.training_batches(
        examples, Order(count, 128, seed=0), range(steps + 1), slice(None)
    )
    next(batches)
    began = time.perf_counter()
    images = sum(len(labels) for _, labels in batches)
    return images / (time.perf_counter() - began), peak_megabytes()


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
