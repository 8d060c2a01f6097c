"""From the `data` and `protocol` settings to each session's images."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from etils import epath
from pydantic import NonNegativeInt, PositiveInt

from fscil_jax.data import digits, folders, protocol
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.protocol import Lesson, Protocol
from fscil_jax.errors import UserError
from fscil_jax.options import Fraction, Options, Seed


class Data(Options):
    name: Literal["folder", "digits", "cifar100", "cub200", "mini_imagenet"] = "folder"
    path: str | None = None
    shot_lists: str | None = None
    split_seed: Seed = 0
    test_fraction: Fraction = 0.2
    train_per_class: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    cache_mb: NonNegativeInt = 1024

    @property
    def location(self) -> epath.Path:
        return epath.Path(self.path or os.environ.get("FSCIL_DATA", "data")).expanduser()


@dataclass(frozen=True)
class Plan:
    lessons: list[Lesson]
    shots: Literal["official", "seeded"]


def open_dataset(data: Data) -> Dataset:
    if data.name == "digits":
        return digits.make(data.split_seed)
    return folders.read(Path(data.location))


def make_plan(data: Data, rules: Protocol, seed: int) -> Plan:
    dataset = open_dataset(data)
    counts = protocol.class_counts(rules, len(dataset.class_names))
    lessons = protocol.divide(dataset, counts)
    return Plan(protocol.draw_shots(lessons, rules.shot, seed), "seeded")
Plan.describe = lambda self: "plan"
