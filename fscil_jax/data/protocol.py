"""Who is in which session."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import Options, Seed
from fscil_jax.core.seeds import generator
from fscil_jax.data import contents
from fscil_jax.data.class_order import ClassOrder
from fscil_jax.data.dataset import Dataset, Examples
from fscil_jax.data.sources.opening import Data


class Protocol(Options):
    """Sizes left at None are chosen to suit the data, and `seed` follows the run's."""

    base_classes: NonNegativeInt | None = None
    """Classes in the base session. By default it is chosen from the data, as are the next three.
    With 0 there is none: on a frozen backbone, every session learns from shots."""
    way: PositiveInt | None = None
    """Classes per incremental session."""
    shot: NonNegativeInt | Literal["all"] | None = None
    """Training images per novel class. By default five, or all of a class that has fewer. `all`
    takes every image, and 0 none, for a head that learns a class from its name."""
    sessions: NonNegativeInt | None = None
    """Incremental sessions. 0 is allowed."""
    ways: tuple[PositiveInt, ...] = ()
    """Each session's number of classes, instead of `way`, if they differ."""
    class_order: ClassOrder | None = None
    """`name`, `numeric`, `seed1993` (NumPy's legacy permutation, as in iCaRL, with any seed), or a
    list of the first classes by name or number."""
    class_seed: Seed | None = None
    """Shuffles the order of the classes."""
    seed: Seed | None = None
    """Draws the shots, and turns the official ones off. By default it follows `seed`."""
    shots: Literal["auto", "official", "seeded"] = "auto"
    """`official` insists on the official lists, and `seeded` ignores them."""
    validation: bool = False
    """Run the validation protocol, which uses no test image."""


@dataclass(frozen=True)
class Task:
    """One session's classes and their images, labelled in the order that classes arrive."""

    class_names: tuple[str, ...]
    train: Examples
    test: Examples
    pool: Examples | None = None  # The training images that `train` was chosen from.

    def after(self, classes: int) -> "Task":
        """The same, when so many more classes have come before it."""

        def later(part: Examples) -> Examples:
            return replace(part, labels=part.labels + classes)

        pool = self.pool and later(self.pool)
        return Task(self.class_names, later(self.train), later(self.test), pool)


def class_counts(protocol: Protocol, available: int) -> list[int]:
    """How many classes each session brings. By default 60 % come first, as in the benchmarks."""
    if available < 2:
        raise UserError(f"The data has {available} class; classifying needs at least two.")
    counts = (_unequal_counts if protocol.ways else _equal_counts)(protocol, available)
    if (first := next(filter(None, counts), 0)) < 2:
        raise UserError(
            f"The first session would have {first} classes, and classifying needs two. Raise "
            "protocol.base_classes or, without a base session, protocol.way and protocol.sessions."
        )
    return counts


def _equal_counts(protocol: Protocol, available: int) -> list[int]:
    base, way, sessions = protocol.base_classes, protocol.way, protocol.sessions
    usual = available * 2 // 5 if available >= 5 else 0
    novel, least = usual if base is None else available - base, 2 if base == 0 else 1
    if way is None:
        way = max(least, novel // sessions if sessions else max(min(5, novel // 2), novel // 10))
    if sessions is None:
        sessions = max(0, novel // way)
    if base is None:
        base = max(2, available - way * sessions)
    if base + way * sessions > available:
        raise UserError(
            f"The protocol needs {base} + {sessions} x {way} = {base + way * sessions} classes, "
            f"but the data has {available}. Lower protocol.base_classes, protocol.sessions or "
            "protocol.way."
        )
    return [base] + [way] * sessions


def _unequal_counts(protocol: Protocol, available: int) -> list[int]:
    if protocol.way is not None:
        raise UserError(
            "protocol.way and protocol.ways are both set. Set one of them to None or ()."
        )
    if (protocol.sessions or 0) > len(protocol.ways):
        raise UserError(
            f"protocol.sessions is {protocol.sessions}, but protocol.ways has {len(protocol.ways)}."
        )
    base = protocol.base_classes
    counts = [max(2, available - sum(protocol.ways)) if base is None else base]
    counts += protocol.ways[: protocol.sessions]
    if sum(counts) > available:
        raise UserError(
            f"The protocol needs {sum(counts)} classes, but the data has {available}. "
            "Lower protocol.base_classes or protocol.ways."
        )
    return counts


def hold_out(
    examples: Examples,
    names: Sequence[str],
    data: Data,
    kept: Collection[str] = (),
) -> tuple[Examples, Examples]:
    """Split each class of two images or more into a part to train on and a part to test on.

    An image's copies follow it, even into another class. The ids in `kept` are for training.
    """
    examples = examples.in_order()
    keys: Sequence[Hashable] = (
        range(len(examples)) if data.as_released else contents.copy_keys(examples)[0]
    )
    held = {key: False for key, name in zip(keys, examples.ids, strict=True) if name in kept}
    for label, positions in examples.positions_by_class().items():
        shuffled = generator(data.split_seed, "hold out", names[label]).permutation(positions)
        distinct = list(dict.fromkeys(keys[at] for at in shuffled))
        count = min(max(1, round(data.test_fraction * len(distinct))), len(distinct) - 1)
        count -= sum(held.get(key, False) for key in distinct)
        free = [key for key in distinct if key not in held]
        held |= {key: place < count for place, key in enumerate(free)}
    tested = np.array([held[key] for key in keys], bool)
    return examples[~tested], examples[tested]


def at_most(
    examples: Examples, per_class: int | None, names: Sequence[str], seed: int, purpose: str
) -> Examples:
    """A seeded sample of each class. A larger sample contains a smaller one."""
    if per_class is None:
        return examples
    examples = examples.in_order()
    keep = np.zeros(len(examples), bool)
    for label, positions in examples.positions_by_class().items():
        keep[generator(seed, purpose, names[label]).permutation(positions)[:per_class]] = True
    return examples[keep]


def for_validation(dataset: Dataset, counts: list[int], data: Data) -> tuple[Dataset, list[int]]:
    """A smaller protocol cut from the base session's training images. Some classes play novel."""
    base = counts[0]
    if base < 3:
        raise UserError(f"protocol.validation needs at least 3 base classes, not {base}.")
    way = min(counts[-1], base * 2 // 5)
    sessions = round(0.4 * base / way) if len(counts) > 1 else 0
    names = dataset.class_names[:base]
    train, held_out = hold_out(dataset.train[dataset.train.labels < base], names, data)
    return Dataset(names, train, held_out), [base - way * sessions] + [way] * sessions


def divide(dataset: Dataset, counts: Sequence[int]) -> list[Task]:
    """Each session's classes with all of their images."""
    assert dataset.test is not None
    tasks, first = [], 0
    for count in counts:
        train, test = (
            part[(part.labels >= first) & (part.labels < first + count)].in_order()
            for part in (dataset.train, dataset.test)
        )
        if missing := set(range(first, first + count)) - set(train.labels.tolist()):
            name = dataset.class_names[min(missing)]
            raise UserError(
                f"The class {name!r} has no training images, or only copies of test images. "
                "Add some, or set data.leave_out to it."
            )
        if count and not (first or len(test)):
            which = "base class" if counts[0] else "class of the first session"
            raise UserError(f"No {which} has a test image. Add images, or check the split.")
        tasks.append(Task(dataset.class_names[first : first + count], train, test))
        first += count
    return tasks


def draw_shots(
    tasks: list[Task], shot: int | None, seed: int, *, equal: bool = False
) -> list[Task]:
    """Keep `shot` images of each novel class, or by default up to five.

    If they must be `equal`, the default is what the smallest class has.
    """
    names = [name for task in tasks for name in task.class_names]
    sizes = {names[c]: size for task in tasks[1:] for c, size in task.train.class_sizes().items()}
    for name, size in sizes.items():
        if shot and size < shot:
            raise UserError(
                f"The class {name!r} has {size} training images, fewer than protocol.shot = "
                f"{shot}. Add images or lower protocol.shot."
            )
    if shot is None:
        shot = min([5, *sizes.values()]) if equal else 5
    drawn = (
        replace(task, train=at_most(task.train, shot, names, seed, "shots")) for task in tasks[1:]
    )
    return [tasks[0], *drawn]
