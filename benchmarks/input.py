"""How many training images a second the host delivers, with no model to feed."""

import time

from benchmarks import stand_ins
from benchmarks.measuring import isolated, peak_megabytes, print_header, print_row
from fscil_jax.data.cache import RowCache
from fscil_jax.data.order import Order
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.views import View

VIEWS = {
    "CIFAR-100": (View(size=32, augment="shift_flip"), 4000),
    "miniImageNet": (View(size=84, fit="stretch_crop", augment="crop_flip"), 60),
    "CUB-200": (View(size=224, fit="crop", augment="crop_flip"), 60),
}


def deliver(name: str, count: int) -> tuple[float, float]:
    (view, steps), examples = VIEWS[name], stand_ins.examples(count, 60, VIEWS[name][0].size)
    loader = Loader(view, workers=None)
    if view.size == 32:
        examples = loader.preload(examples, RowCache(2**30))
    batches = loader.training_batches(
        examples, Order(count, 128, seed=0), range(steps + 1), slice(None)
    )
    next(batches)
    began = time.perf_counter()
    images = sum(len(labels) for _, labels in batches)
    return images / (time.perf_counter() - began), peak_megabytes()


if __name__ == "__main__":
    print_header("View", "Images in the data set", "Images a second", "Memory (MB)")
    for name, count in (
        ("CIFAR-100", 30_000),
        ("miniImageNet", 30_000),
        ("CUB-200", 3_000),
        ("CUB-200", 300_000),
    ):
        print_row([name, f"{count:,}", *isolated(deliver, name, count)])
