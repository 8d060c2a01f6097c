"""How time and memory grow with the classes, the primitives and the images."""

import time

import jax
import numpy as np

from benchmarks import score, stand_ins
from benchmarks.measuring import isolated, milliseconds, peak_megabytes, print_header, print_row
from fscil_jax import composition_score
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.experiment import initialisation
from fscil_jax.learner import learning
from fscil_jax.learner.model import Model
from fscil_jax.scores.reuse import reuse_among
from fscil_jax.training import devices


def scoring(classes: int) -> tuple[float, float]:
    """128 images against this many classes, at CUB ResNet-18's shape."""
    arrays, compiled = (
        jax.device_put(score.operands([128, 49, classes, 49, 512])),
        jax.jit(composition_score),
    )
    return milliseconds(lambda: compiled(*arrays).block_until_ready()) / 1000, peak_megabytes()


def reuse(classes: int) -> tuple[float, float]:
    """Attention among 64 primitives a class, of 64 channels, with its gradient."""
    primitives = np.random.default_rng(0).standard_normal((classes, 64, 64), np.float32) / 64
    compiled = jax.jit(jax.grad(lambda z: (reuse_among(z, 1024.0) ** 2).sum()))
    return milliseconds(lambda: compiled(primitives).block_until_ready()) / 1000, peak_megabytes()


def base_session(count: int) -> tuple[float, float]:
    """Decode this many images to 16 px, train the demo's network for an epoch, and enrol."""
    devices.use_cpu_cores(128)
    # The larger set does not fit this cache.
    fields = {"view.size": 16, "data.cache_mb": 64, "train.epochs": 1, "train.batch_size": 128}
    settings = Settings.of(read_config("demo:method=prototype", fields))
    initial = initialisation.untrained(settings)
    model, began = Model(initial.settings, initial.architecture), time.perf_counter()
    examples = model.loader.preload(stand_ins.examples(count, 60, 32), model.cache)
    learning.learn(
        model, model.random_params(), learning.make_session(model, [stand_ins.names(60)], examples)
    )
    return time.perf_counter() - began, peak_megabytes()


if __name__ == "__main__":
    print_header("Job", "Size", "Seconds", "Memory (MB)")
    for job, unit, sizes in (
        (scoring, "classes", (100, 1000)),
        (reuse, "classes", (100, 400)),
        (base_session, "images", (50_000, 500_000)),
    ):
        for size in sizes:
            seconds, megabytes = isolated(job, size)
            print_row(
                [job.__name__.replace("_", " "), f"{size:,} {unit}", f"{seconds:.2f}", megabytes]
            )
