"""The words for a class, which a text tower reads."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import pydantic

from fscil_jax.core.errors import UserError
from fscil_jax.core.options import HeadField, Options
from fscil_jax.core.paths import expanded
from fscil_jax.data import name_files
from fscil_jax.data.name_files import Pair
from fscil_jax.data.sources import spreadsheets
from fscil_jax.data.sources.entries import canonical

ByClass = Mapping[str, str | Sequence[str]] | str | os.PathLike[str]

_NUMBERING = re.compile(r"^(\d+\.(?!\d)|n\d{8}[-_ ])")  # As in CUB, and in Stanford Dogs.
_ONLY_COUNTS = "(class|cls|label|cat|category|cluster|group|type|item|object|obj|sku|subject)"


class Naming(Options):
    """What a head that uses class names is told of them. A run keeps its files' contents."""

    templates: HeadField[str | tuple[str, ...]] = "a photo of a {}."
    """The sentence around a name, or several, or a `.txt` file with one a line."""
    readable: HeadField[tuple[Pair, ...]] = ()
    """A CSV or JSON file of classes and their names, as in `n02099601,golden retriever`."""
    descriptions: HeadField[tuple[Pair, ...]] = ()
    """A CSV or JSON file of classes and sentences that describe them, any number for each."""

    @pydantic.field_validator("templates")
    @classmethod
    def _with_places(cls, given: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if isinstance(given, str) and given.lower().endswith(".txt"):
            given = tuple(line for _, line in spreadsheets.lines(expanded(given)))
        templates = (given,) if isinstance(given, str) else given
        for template in templates or ("",):
            if "{}" not in template:
                raise UserError(
                    f"Each of names.templates needs {{}} where the name goes, and {template!r} has "
                    "none."
                )
        return templates if templates[1:] else templates[0]

    @pydantic.field_validator("readable", mode="before")
    @classmethod
    def _one_each(cls, given: Any) -> list[Pair]:
        found, first = _pairs(given, "name"), dict[str, str]()
        for name, text in found:
            if first.setdefault(name, text) != text:
                raise UserError(
                    f"The class {name!r} has two readable names, {first[name]!r} and {text!r}. "
                    "Keep one."
                )
        return found

    @pydantic.field_validator("descriptions", mode="before")
    @classmethod
    def _any_number(cls, given: Any) -> list[Pair]:
        return _pairs(given, "description")

    @classmethod
    def of(cls, readable: ByClass | None, descriptions: ByClass | None) -> "Naming":
        return cls.model_construct(
            readable=tuple(cls._one_each(readable)),
            descriptions=tuple(cls._any_number(descriptions)),
        )

    def updated(self, new: "Naming") -> "Naming":
        """With the other's texts in place of its own for the same classes."""
        return Naming(
            templates=self.templates,
            readable=_replaced(self.readable, new.readable),
            descriptions=_replaced(self.descriptions, new.descriptions),
        )

    def in_words(self, name: str) -> str | None:
        """The class's readable name. It has none if it goes by a number or an id."""
        if given := _texts(self.readable, _entry(self.readable, name)):
            return given[0].replace("_", " ")
        folders = [_spaced(part) for part in name.split("/")]
        return " ".join(filter(_has_words, folders)) if _has_words(folders[-1]) else None

    def sentences(self, name: str) -> list[str]:
        """The templates, filled in. A class without a readable name has none."""
        templates = (self.templates,) if isinstance(self.templates, str) else self.templates
        words = self.in_words(name)
        return [template.replace("{}", words) for template in templates] if words else []

    def described(self, name: str) -> list[str]:
        return _texts(self.descriptions, self.entries(name)["descriptions"])

    def entries(self, name: str) -> dict[str, str | None]:
        """By field, the entry that stands for this class. Descriptions may go by its words."""
        described = _entry(self.descriptions, name)
        return {
            "readable": _entry(self.readable, name),
            "descriptions": described or _entry(self.descriptions, self.in_words(name) or name),
        }


def _pairs(given: Any, kind: str) -> list[Pair]:
    """From a dict, a file, or a list of files and pairs. The order in which they came is lost."""
    found = []
    for item in filter(None, given if isinstance(given, list | tuple) else [given]):
        if isinstance(item, Mapping | list | tuple):
            found += name_files.pairs(item if isinstance(item, Mapping) else [item])
        elif (file := expanded(str(item))).exists():
            found += name_files.read(file, kind)
        else:
            raise UserError(
                f"There is no file {item} of {kind}s. A run that has begun keeps its own copy, and "
                "continues with: fscil run --config=RUN/run.json --workdir=RUN"
            )
    tidy = {(canonical(name.strip()), " ".join(canonical(text).split())) for name, text in found}
    return sorted((name, text) for name, text in tidy if text)


def _replaced(old: tuple[Pair, ...], new: tuple[Pair, ...]) -> tuple[Pair, ...]:
    classes = {_key(name) for name, _ in new}
    return (*(pair for pair in old if _key(pair[0]) not in classes), *new)


def _entry(table: tuple[Pair, ...], name: str) -> str | None:
    """The one that is spelt as the class is, or else nearly, or else as its innermost folder."""
    entries = _by_spelling(table)
    spellings = name, _key(name), _key(name.rpartition("/")[2])
    return next((entries[spelling] for spelling in spellings if spelling in entries), None)


@lru_cache(maxsize=2)
def _by_spelling(table: tuple[Pair, ...]) -> dict[str, str]:
    return {_key(name): name for name in dict(table)} | {name: name for name, _ in table}


def _texts(table: Iterable[Pair], entry: str | None) -> list[str]:
    return [text for name, text in table if name == entry]


def _key(name: str) -> str:
    return _spaced(name).casefold().lstrip("0")  # Spreadsheets drop a number's leading zeros.


def _spaced(name: str) -> str:
    return " ".join(re.sub("[-_]", " ", _NUMBERING.sub("", name) or name).split())


def _has_words(name: str) -> bool:
    """Beside a number, it takes a word that says more than "class" or "id" does."""
    if not re.search(r"\d", name):
        return any(map(str.isalpha, name))
    words = re.findall(r"\b[^\W\d]{3,}\b", name.lower())
    return any(not re.fullmatch(_ONLY_COUNTS, word) for word in words)
