"""From the `data` and `protocol` settings to each session's images."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

import fscil_jax.data.sources.coop  # noqa: F401  It registers its data source.
from fscil_jax.core.caching import LastUsed
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data import class_order, contents, novel, official, protocol, shot_lists
from fscil_jax.data.dataset import Dataset, Examples
from fscil_jax.data.novel import NovelData
from fscil_jax.data.protocol import Protocol, Task
from fscil_jax.data.sources.benchmarks import BENCHMARKS, WITH_LISTS
from fscil_jax.data.sources.layout import names_in
from fscil_jax.data.sources.opening import Data, open_dataset

_ONE_DATA_SET = NovelData()
_KEEP_DUPLICATES = (*BENCHMARKS, "imagenet_subset", "coop", "digits")


@dataclass(frozen=True)
class Plan:
    """`shots` are "listed" if they come from lists that are not the official ones."""

    tasks: list[Task]
    shots: Literal["official", "listed", "seeded", "all"]
    summary: str = ""  # Of the data, as it was read.
    copy: str | None = None  # Of miniImageNet, such as "84 px" or "full size".
    bits: int | None = None  # That its 16-bit images use, if it has any.
    has_base: bool = True  # If not, the first task has only its shots, like the others.

    @property
    def classes(self) -> int:
        return sum(len(task.class_names) for task in self.tasks)

    def describe(self) -> str:
        text, later = "no base session", self.tasks
        if self.has_base:
            base, *later = self.tasks
            text = f"{len(base.class_names)} base classes ({len(base.train):,} images)"
        ways = [str(len(task.class_names)) for task in later]
        if later and self.shots == "all":
            images = sum(len(task.train) for task in later)
            text += f", then sessions of {', '.join(ways)} classes with all their {images:,} images"
        elif later:
            way = f"{len(ways)} x {ways[0]}" if len(set(ways)) == 1 else ", ".join(ways)
            sizes = {size for task in later for size in task.train.class_sizes().values()} or {0}
            shot = str(max(sizes)) if len(sizes) == 1 else f"{min(sizes)} to {max(sizes)}"
            text += f", then {way}-way {shot}-shot with {self.shots} shots"
        tests = sum(len(task.test) for task in self.tasks)
        return f"{self.summary}\nProtocol: {text}; {tests:,} images to test on."


class _Opened(NamedTuple):
    """A data set, with its classes in the protocol's order."""

    data: Data
    dataset: Dataset
    summary: str
    copy: str | None
    reordered: bool


def make_plan(
    data: Data,
    rules: Protocol,
    shot_seed: int,
    reused: LastUsed | None = None,
    novel_data: NovelData = _ONE_DATA_SET,
) -> Plan:
    reused = reused or LastUsed()
    first = _opened(reused.get("data set", data, lambda: open_dataset(data)), data, rules)
    if not novel_data.given:
        counts = protocol.class_counts(rules, len(first.dataset.class_names))
        return _planned(first, counts, rules, shot_seed)
    other, own_rules = novel_data.beside(data), rules
    if class_order.is_list(rules.class_order):  # It names the base classes.
        own_rules = rules.model_copy(update={"class_order": None})
    with novel.in_its_own_terms():
        dataset = reused.get("novel data set", other, lambda: open_dataset(other))
        second = _opened(dataset, other, own_rules)
    return _across(first, second, rules, shot_seed)


def _across(first: _Opened, second: _Opened, rules: Protocol, shot_seed: int) -> Plan:
    """The base session is what it would be alone, so a run without the second data can give it."""
    base_names, names = first.dataset.class_names, second.dataset.class_names
    alone = rules.model_copy(update={"sessions": 0, "ways": ()})
    (count,) = protocol.class_counts(alone, len(base_names))
    both = rules.model_copy(update={"base_classes": count})
    _, *ways = protocol.class_counts(both, count + len(names))
    if rules.validation or not ways:
        return _planned(first, [count, *ways], alone, shot_seed)
    base = _planned(first, [count], alone, shot_seed)
    with novel.in_its_own_terms():
        novel.check_names(base_names[:count], names[: sum(ways)])
        dataset = novel.without_copies(second.dataset, sum(ways), used_images(base))
        later = _planned(second._replace(dataset=dataset), [0, *ways], rules, shot_seed)
    summary = f"{base.summary}\nNovel data{later.summary.removeprefix('Data')}"
    if dropped := _size(second.dataset) - _size(dataset):
        summary += f"\nCopies of base images, left out of the novel classes: {dropped:,}."
    tasks = [*base.tasks, *(task.after(count) for task in later.tasks)]
    bits = max(base.bits or 0, later.bits or 0) or None
    return Plan(tasks, later.shots, summary, base.copy or later.copy, bits)


def _size(dataset: Dataset) -> int:
    return len(dataset.train) + len(dataset.test or ())


def _opened(dataset: Dataset, data: Data, rules: Protocol) -> _Opened:
    layout, dataset = dataset.layout, official.arrange(dataset, data)
    copy, usual_order = official.copy_of(dataset, data), dataset.class_names
    if data.leave_out or data.rename:
        kept = class_order.edit(dataset, names_in(data.leave_out), names_in(data.rename))
        # Names alone do not change a benchmark's order.
        usual_order = kept.class_names if len(kept.class_names) == len(usual_order) else ()
        dataset = kept
    summary = _summary(dataset, f"{layout}, the {copy} copy" if copy else layout, data)
    dataset = _ordered(dataset, rules)
    return _Opened(data, dataset, summary, copy, dataset.class_names != usual_order)


def _planned(opened: _Opened, counts: list[int], rules: Protocol, shot_seed: int) -> Plan:
    """A base session of no classes stays in the plan until the end, as an empty task."""
    data, dataset, summary, copy, reordered = opened
    names = dataset.class_names
    own = None
    if data.own_shots and rules.shots == "auto":
        own = shot_lists.read_own(data.own_shots, dataset)
    if sum(counts) < len(names) and rules.sessions is None:
        warn(
            f"The last {len(names) - sum(counts)} classes do not fill a session, and are left out."
        )
    if dataset.test is None:
        used = dataset.train[dataset.train.labels < sum(counts)]
        dataset = Dataset(names, *protocol.hold_out(used, names, data, own or ()))
    if rules.validation:
        dataset, counts = protocol.for_validation(dataset, counts, data)
        summary += "\nValidation uses only the base classes' training images, and no test image."

    def planned(dataset: Dataset) -> Plan:
        tasks = [replace(task, pool=task.train) for task in protocol.divide(dataset, counts)]
        plan = _choose_shots(tasks, data, rules, shot_seed, own, reordered=reordered)
        return _limited(plan, data)

    plan = planned(dataset)
    # A benchmark keeps its few duplicates, or its figures could not be compared with others'.
    if not (data.as_released or data.name in _KEEP_DUPLICATES):
        found: dict[int, tuple[str, str]] = {}
        # Only the images in use are opened, unless those that replace copies are copies too.
        while more := contents.copies_across(*used_images(plan)):
            found |= contents.copies_across(dataset.train, used_images(plan)[1]) if found else more
            others = dataset.train[~np.isin(dataset.train.rows, list(found))]
            plan = planned(replace(dataset, train=others))
        if found:
            summary += (
                f"\nCopies of test images, left out of training: {len(found):,}. "
                f"For example, {' is '.join(min(found.values()))}."
            )
    tested = {label for task in plan.tasks for label in task.test.labels.tolist()}
    if untested := [names[label] for label in range(plan.classes) if label not in tested]:
        some = ", ".join(untested[:10])
        warn(f"Classes that are learnt but have no test image: {len(untested)} ({some}).")
    tasks, bits = (
        [task for task in plan.tasks if task.class_names],
        contents.bits_in_use(*used_images(plan)),
    )
    return Plan(tasks, plan.shots, summary, copy, bits, has_base=counts[0] > 0)


def _limited(plan: Plan, data: Data) -> Plan:
    names, tasks = [name for task in plan.tasks for name in task.class_names], []
    for session, task in enumerate(plan.tasks):
        most = data.train_per_class if session == 0 or plan.shots == "all" else None
        train = protocol.at_most(task.train, most, names, data.split_seed, "train")
        test = protocol.at_most(task.test, data.test_per_class, names, data.split_seed, "test")
        tasks.append(replace(task, train=train, test=test))
    return replace(plan, tasks=tasks)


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


def _choose_shots(
    tasks: list[Task],
    data: Data,
    rules: Protocol,
    seed: int,
    own: set[str] | None,
    *,
    reordered: bool,
) -> Plan:
    if rules.shot == "all":
        if rules.shots == "official" or own:
            raise UserError(
                "protocol.shot=all takes every image, so the shots cannot be official or listed."
            )
        return Plan(tasks, "all")
    if own and rules.seed is None and not rules.validation:
        return Plan(shot_lists.select_own(tasks, own, rules.shot), "listed")
    insisted = rules.shots == "official" or (rules.shots == "auto" and data.shot_lists is not None)
    expected = rules.shots == "auto" and data.name in WITH_LISTS and len(tasks) > 1
    if not rules.validation and (insisted or expected):
        departure = _departure(tasks, data, rules, reordered=reordered)
        try:
            if departure:
                raise shot_lists.MismatchError(departure)
            return _from_lists(tasks, data, rules)
        except shot_lists.MismatchError as mismatch:
            fault = (
                f"The session lists do not apply: {mismatch}. "
                "Fix that, or set protocol.shots=seeded."
            )
            if insisted:
                raise UserError(fault) from None
            # Shots are drawn only where the config itself has left the benchmark.
            if not (departure or data.official_split is False):
                data.refuse(fault)
            warn(
                f"THE SHOTS ARE SEEDED, NOT THE OFFICIAL ONES: {mismatch}. "
                "Published figures use other shots."
            )
    return Plan(protocol.draw_shots(tasks, rules.shot, seed, equal=data.as_released), "seeded")


def _departure(tasks: list[Task], data: Data, rules: Protocol, *, reordered: bool) -> str | None:
    """How the config rules out a benchmark's lists."""
    if rules.seed is not None:
        return "protocol.seed asks for a draw"
    if (benchmark := WITH_LISTS.get(data.name)) is None:
        return f"there are none for data.name = {data.name!r}"
    if reordered:
        return "the classes are not in the benchmark's order"
    counts = tuple(len(task.class_names) for task in tasks)
    usual = counts == benchmark.class_counts[: len(counts)] and rules.shot in (None, benchmark.shot)
    return None if usual or data.shot_lists else "the protocol is not the benchmark's"


def _from_lists(tasks: list[Task], data: Data, rules: Protocol) -> Plan:
    lists = shot_lists.read(data.name, len(tasks), data.shot_lists)
    tasks = shot_lists.select(tasks, lists)
    for task, shots in zip(tasks[1:], lists[1:], strict=True):
        if rules.shot is not None and set(task.train.class_sizes().values()) != {rules.shot}:
            raise shot_lists.MismatchError(
                f"{shots.file} does not name protocol.shot = {rules.shot} images of each class"
            )
    if changed := [shots.file for shots in lists if not shots.official]:
        warn(f"{changed[0]} differs from the official list. Published figures use other shots.")
    return Plan(tasks, "listed" if changed else "official")


def used_images(plan: Plan) -> tuple[Examples, Examples]:
    """All sessions' training images, and their test images."""
    train, test = zip(*((task.train, task.test) for task in plan.tasks), strict=True)
    return _in_a_row(train), _in_a_row(test)


def _in_a_row(parts: tuple[Examples, ...]) -> Examples:
    if any(part.source is not parts[0].source for part in parts):
        return Examples.joined(*parts)
    columns = zip(*((part.rows, part.labels, part.ids) for part in parts), strict=True)
    return Examples(parts[0].source, *map(np.concatenate, columns))
