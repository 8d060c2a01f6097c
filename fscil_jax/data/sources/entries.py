"""From labelled files, wherever their labels were found, to a data set."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Dataset, Examples, Listed
from fscil_jax.data.sources import roles


class Entry(NamedTuple):
    """`class_name` is empty if it has no label, and `split` if nothing gives it one."""

    path: str
    class_name: str
    id: str
    split: str = ""

    @property
    def trains(self) -> bool:
        return roles.read(self.split).role in ("", "train")


def by_split(entries: Iterable[Entry], source: object) -> tuple[list[Entry], list[Entry] | None]:
    """Those to train on, and of the other splits the one to test on."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault("" if entry.trains else entry.split, []).append(entry)
    if "" not in groups:
        raise UserError(f"{source} lists no training images.")
    train, names = groups.pop(""), sorted(groups, key=roles.preference)
    if names[1:]:
        warn(f"Testing on the {names[0]} images in {source}, and not using {', '.join(names[1:])}.")
    return train, groups[names[0]] if names else None


def assemble(train: list[Entry], test: list[Entry] | None, layout: str = "") -> Dataset:
    """Classes are numbered in sorted order. A file that is in both parts is only tested on."""
    tested = {entry.path for entry in test or ()}
    if both := sum(entry.path in tested for entry in train):
        if both == len(train):
            raise UserError(
                "Every training image is a test image too. Name other images to test on."
            )
        warn(
            f"Files listed for both training and testing: {both:,}. They are left out of training."
        )
        train = [entry for entry in train if entry.path not in tested]
    trained, others = ({entry.class_name for entry in part} for part in (train, test or ()))
    name_of = _matched(trained, others)
    names = sorted(set(name_of.values()))
    number = {name: label for label, name in enumerate(names)}
    label_of = {spelling: number[name] for spelling, name in name_of.items()}

    def examples(entries: list[Entry]) -> Examples:
        return Examples.of(
            Listed([entry.path for entry in entries]),
            [label_of[entry.class_name] for entry in entries],
            [canonical(entry.id) for entry in entries],
        )

    return Dataset(tuple(names), examples(train), None if test is None else examples(test), layout)


def unwrapped(dataset: Dataset) -> Dataset:
    """Without the folders that are in every class's name: `Objects/owl/images` is an `owl`."""
    names = [name.split("/") for name in dataset.class_names]
    while all(
        len(parts) > 1 and roles.is_filler(parts[-1]) and parts[-1] == names[0][-1]
        for parts in names
    ):
        names = [parts[:-1] for parts in names]
    while all(len(parts) > 1 and parts[0] == names[0][0] for parts in names):
        names = [parts[1:] for parts in names]
    return replace(dataset, class_names=tuple(map("/".join, names)))


def canonical(name: str) -> str:
    """macOS spells accents in file names with other code points than everyone else."""
    return unicodedata.normalize("NFC", name)


def _matched(trained: Collection[str], tested: Collection[str]) -> dict[str, str]:
    """The class of each spelling. A test class that is filed elsewhere goes by its last name."""
    name_of = {spelling: canonical(spelling) for spelling in {*trained, *tested}}
    known = {name_of[spelling] for spelling in trained}
    strays = [spelling for spelling in tested if name_of[spelling] not in known]
    if not strays:
        return name_of
    claims = Counter(map(_last_name, known)) + Counter(map(_last_name, strays))
    owner = {_last_name(name): name for name in known - {name_of[spelling] for spelling in tested}}
    if unseen := sorted(
        s for s in strays if _last_name(s) not in owner or claims[_last_name(s)] != 2
    ):
        raise UserError(
            f"These classes have test images but no training images: {', '.join(unseen[:10])}. "
            "Check the spelling of their names, or state data.class_depth or data.test_path."
        )
    name_of |= {spelling: owner[_last_name(spelling)] for spelling in strays}
    shorter = {name: "/".join(_telling_parts(name)) for name in known}
    return (
        {s: shorter[name] for s, name in name_of.items()}
        if len(set(shorter.values())) == len(known)
        else name_of
    )


def _telling_parts(name: str) -> list[str]:
    return [part for part in name.split("/") if not roles.is_filler(part)] or [name]


def _last_name(name: str) -> str:
    last = canonical(_telling_parts(name)[-1]).casefold()
    return str(int(last)) if last.isdecimal() else last  # A list says 7 for the folder 00007.
