"""Whether a name says train, test or mask, however it is spelt."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

Role = Literal["train", "test", "validation", ""]

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval")  # By preference.

_ROLES: dict[str, Role] = dict.fromkeys(TRAIN_NAMES, "train")
_ROLES["trainval"] = "train"
_ROLES |= dict.fromkeys(("test", "testing", "tests", "t10k"), "test")
_ROLES |= dict.fromkeys((*TEST_NAMES[2:], "evaluation", "holdout"), "validation")
_FILLER = "dataset|sets?|data|images?|imgs?|photos|pictures|files|splits?|folder|dir|list"
_TRIMMINGS = ("seg", "final", "public", "private", "unlabeled", "unlabelled", "v")
_GLUED = re.compile(rf"(?:{_FILLER})?({'|'.join(_ROLES)})(?:{_FILLER})?")
# These are too vague to read a split from, and too suspect to pass over.
_HINTS = "dev|devel|tst|heldout|held|hold|unseen|query|folds?|splits?|teste|prueba|pruebas|testen"
_NOT_TRAIN = "|".join(name for name, role in _ROLES.items() if role != "train")
_HELD_OUT = re.compile(rf"(?:{_FILLER})?(?:{_NOT_TRAIN}|{_HINTS})(?:{_FILLER})?")
_HELD_OUT_WITHIN = re.compile(f"{_NOT_TRAIN}|{_HINTS}")  # Quick, and rules out most names.
MASKS = frozenset(
    "mask masks gt ground truth groundtruth seg segmentation segmentations trimap trimaps matte "  # noqa: SIM905
    "annotation annotations label labels".split()
)


class Reading(NamedTuple):
    """`rest` has the words that say neither the role nor something like "set" or "images"."""

    role: Role
    rest: tuple[str, ...]


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"t10k|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


@lru_cache(maxsize=4096)
def read(name: str) -> Reading:
    matches = [_GLUED.fullmatch(word) for word in words(name)]
    found = {_ROLES[match[1]] for match in matches if match}
    rest = (
        w
        for w, match in zip(words(name), matches, strict=True)
        if not (match or is_filler(w) or w in _TRIMMINGS)
    )
    return Reading(found.pop() if len(found) == 1 else "", tuple(rest))


def plain(name: str) -> Role:
    """The role of `Training` or `test_set`, and none for `freight_train` or `test_tube`."""
    role, rest = read(name)
    return "" if rest else role


def of_file(file: Path) -> Role:
    return read(file.stem).role or plain(file.parent.name)


def may_hold_out(text: str) -> bool:
    """Whether any of its words could mark images as not for training."""
    return bool(_HELD_OUT_WITHIN.search(text.lower())) and any(
        map(_HELD_OUT.fullmatch, set(words(text)))
    )


@lru_cache(maxsize=4096)
def says_mask(name: str) -> bool:
    return any(word in MASKS and word != "ground" for word in words(name))


def is_filler(word: str) -> bool:
    return bool(re.fullmatch(_FILLER, word.lower()))


def preference(name: str) -> tuple[bool, int, str]:
    """Sorts test before validation, and the usual spellings before others."""
    usual = (*TRAIN_NAMES, *TEST_NAMES)
    place = usual.index(name.lower()) if name.lower() in usual else len(usual)
    return read(name).role == "validation", place, name
