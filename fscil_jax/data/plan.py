"""From the `data` and `protocol` settings to each session's images."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fscil_jax.caching import LastUsed
from fscil_jax.console import warn
from fscil_jax.data import class_order, official, protocol, shot_lists
from fscil_jax.data.dataset import Dataset, Examples
from fscil_jax.data.protocol import Protocol, Task
from fscil_jax.data.sources.benchmarks import BENCHMARKS
from fscil_jax.data.sources.opening import Data, open_dataset
from fscil_jax.errors import UserError


@dataclass(frozen=True)
class Plan:
    """`shots` are "listed" if they come from lists that are not the official ones."""

    tasks: list[Task]
    shots: Literal["official", "listed", "seeded", "all"]
    summary: str = ""  # Of the data, as it was read.

    @property
    def classes(self) -> int:
        return sum(len(task.class_names) for task in self.tasks)

    def describe(self) -> str:
        base, *later = self.tasks
        text = f"{len(base.class_names)} base classes ({len(base.train):,} images)"
        if later and self.shots == "all":
            ways = ", ".join(str(len(task.class_names)) for task in later)
            images = sum(len(task.train) for task in later)
            text += f", then sessions of {ways} classes with all their {images:,} images"
        elif later:
            way = len(later[0].class_names)
            shot = len(later[0].train) / way
            text += f", then {len(later)} x {way}-way {shot:g}-shot with {self.shots} shots"
        tests = sum(len(task.test) for task in self.tasks)
        return f"{self.summary}\nProtocol: {text}; {tests:,} images to test on."


def make_plan(data: Data, rules: Protocol, shot_seed: int, reused: LastUsed | None = None) -> Plan:
    wishes = {"insist": _insists(data, rules), "need_lists": rules.shots != "seeded"}
    dataset = (reused or LastUsed()).get("data set", data, lambda: open_dataset(data))
    layout, dataset = dataset.layout, official.arrange(dataset, data, **wishes)
    summary = _summary(dataset, layout, data)
    usual_order, dataset = dataset.class_names, _ordered(dataset, rules)
    names, seed = dataset.class_names, data.split_seed
    counts = protocol.class_counts(rules, len(names))
    if sum(counts) < len(names) and rules.sessions is None:
        warn(
            f"The last {len(names) - sum(counts)} classes do not fill a session, and are left out."
        )
    if dataset.test is None:
        used = dataset.train[dataset.train.labels < sum(counts)]
        dataset = Dataset(names, *protocol.hold_out(used, names, data.test_fraction, seed))
    if rules.validation:
        dataset, counts = protocol.for_validation(dataset, counts, data.test_fraction, seed)
    tasks = protocol.divide(dataset, counts)
    plan = _choose_shots(tasks, data, rules, shot_seed, reordered=names != usual_order)

    def limited(index: int, task: Task) -> Task:
        most = data.train_per_class if index == 0 or plan.shots == "all" else None
        return replace(
            task,
            train=protocol.at_most(task.train, most, names, seed, "train"),
            pool=tasks[index].train,
            test=protocol.at_most(task.test, data.test_per_class, names, seed, "test"),
        )

    return replace(
        plan, summary=summary, tasks=[limited(*numbered) for numbered in enumerate(plan.tasks)]
    )


def _summary(dataset: Dataset, layout: str, data: Data) -> str:
    images = (
        f"{len(dataset.train):,} images, of which {data.test_fraction:.0%} are held out for testing"
    )
    if dataset.test is not None:
        images = f"{len(dataset.train):,} training and {len(dataset.test):,} test images"
    return f"Data: {layout}; {len(dataset.class_names):,} classes; {images}."


def _ordered(dataset: Dataset, rules: Protocol) -> Dataset:
    if rules.class_order is not None and rules.class_seed is not None:
        raise UserError("protocol.class_order and protocol.class_seed are both set. Keep one.")
    if rules.class_order is not None:
        return class_order.arrange(dataset, rules.class_order)
    if rules.class_seed is not None:
        return class_order.shuffle(dataset, rules.class_seed)
    if class_order.numbered(dataset.class_names):
        warn(
            f"The classes are in the order of text: {', '.join(dataset.class_names[:4])} ... "
            "For that of numbers, set protocol.class_order=numeric."
        )
    return dataset


def _insists(data: Data, rules: Protocol) -> bool:
    return rules.shots == "official" or (rules.shots == "auto" and data.shot_lists is not None)


def _choose_shots(
    tasks: list[Task], data: Data, rules: Protocol, seed: int, *, reordered: bool
) -> Plan:
    if rules.shot == "all":
        if rules.shots == "official":
            raise UserError(
                "protocol.shot=all takes every image, so protocol.shots cannot be official."
            )
        return Plan(tasks, "all")
    insisted = _insists(data, rules)
    expected = rules.shots == "auto" and data.name in BENCHMARKS and len(tasks) > 1
    if not rules.validation and (insisted or expected):
        try:
            if reordered:
                raise shot_lists.MismatchError("the classes are not in the benchmark's order")
            return _from_lists(tasks, data, rules)
        except shot_lists.MismatchError as mismatch:
            if insisted:
                raise UserError(
                    f"The session lists do not apply: {mismatch}. "
                    "Fix that, or set protocol.shots=seeded."
                ) from None
            warn(
                f"THE SHOTS ARE SEEDED, NOT THE OFFICIAL ONES: {mismatch}. "
                "Published figures use other shots."
            )
    return Plan(protocol.draw_shots(tasks, rules.shot, seed), "seeded")


def _from_lists(tasks: list[Task], data: Data, rules: Protocol) -> Plan:
    benchmark = BENCHMARKS.get(data.name)
    counts = tuple(len(task.class_names) for task in tasks)
    if benchmark is None:
        raise shot_lists.MismatchError(f"there are none for data.name = {data.name!r}")
    if rules.seed is not None:
        raise shot_lists.MismatchError("protocol.seed asks for a draw")
    if data.shot_lists is None and (
        counts != benchmark.class_counts[: len(counts)] or rules.shot not in (None, benchmark.shot)
    ):
        raise shot_lists.MismatchError("the protocol is not the benchmark's")
    lists = shot_lists.read(data.name, len(tasks), data.shot_lists)
    tasks = shot_lists.select(tasks, lists)
    for task, shots in zip(tasks[1:], lists[1:], strict=True):
        if rules.shot and {len(p) for p in task.train.positions_by_class().values()} != {
            rules.shot
        }:
            raise shot_lists.MismatchError(
                f"{shots.file} does not name protocol.shot = {rules.shot} images of each class"
            )
    if changed := [shots.file for shots in lists if not shots.official]:
        warn(f"{changed[0]} differs from the official list. Published figures use other shots.")
    return Plan(tasks, "listed" if changed else "official")


def used_images(plan: Plan) -> tuple[Examples, Examples]:
    """All sessions' training images, and their test images."""

    def joined(parts: list[Examples]) -> Examples:
        rows, labels, ids = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("rows", "labels", "ids")
        )
        return Examples(parts[0].source, rows, labels, ids)

    return joined([task.train for task in plan.tasks]), joined([task.test for task in plan.tasks])
