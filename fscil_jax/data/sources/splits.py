"""Which folders are for training and which for testing. Where that is in doubt, it refuses."""

from dataclasses import dataclass

from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import roles
from fscil_jax.data.sources.layout import OR_CLASSES, STATE_THEM
from fscil_jax.data.sources.tree import Folder


@dataclass(frozen=True)
class Split:
    """Folders that lie side by side in `parent`. `tests` are in the order of preference."""

    parent: Folder
    train: Folder
    tests: tuple[Folder, ...]

    @property
    def confirmed(self) -> bool:
        """What a test folder has too is a class, whatever it looks like."""
        return any(_paths(self.train) == _paths(test) for test in self.tests)


def find(root: Folder, *, doubt: bool) -> list[Split]:
    """None, one above the classes, or one inside each of several classes."""
    found = _pairs_below(root) or _train_alone(root, doubt)
    if len(found) > 1 and any(has_classes(split.train) for split in found):
        places = " and ".join(split.parent.path for split in found[:2])
        raise UserError(f"{places} each have a train and a test folder. Name one as data.path.")
    if len(found) == 1 and 2 * found[0].parent.count() < root.count():
        raise UserError(
            f"{found[0].parent.path} has a train and a test folder, but most images in {root.path} "
            f"lie elsewhere. {STATE_THEM}."
        )
    return found


def beside(root: Folder, test: str, *, doubt: bool) -> Folder:
    """The training images in `root`, where only the test folder has been stated."""
    if len(found := _pairs_below(root)) == 1:
        return found[0].train
    root.set_aside(lambda _, folder: folder.path == test)
    found = find(root, doubt=doubt)
    return found[0].train if found else root


def _paths(split: Folder) -> set[tuple[str, ...]]:
    return {parts for parts, folder in contents(split).walk() if folder.images}


def contents(split: Folder) -> Folder:
    """Unzipping often puts a folder inside another of its name."""
    lone = split.children[0] if len(split.children) == 1 and not split.images else None
    return contents(lone) if lone and roles.read(lone.name) == roles.read(split.name) else split


def has_classes(split: Folder) -> bool:
    return any(name_of_class(parts) for parts, folder in contents(split).walk() if folder.images)


def name_of_class(parts: tuple[str, ...]) -> str:
    """Empty for a folder such as `images`, whose name tells nothing."""
    return "" if all(map(roles.is_filler, parts)) else "/".join(parts)


def _pairs_below(folder: Folder) -> list[Split]:
    named = sorted(
        (c for c in folder.children if roles.read(c.name).role),
        key=lambda c: roles.preference(c.name),
    )
    tests = [child for child in named if roles.read(child.name).role != "train"]
    for train in (child for child in named if child not in tests):
        if partners := tuple(test for test in tests if _belong_together(train, test)):
            return [Split(folder, train, partners)]
    return [split for child in folder.children for split in _pairs_below(child)]


def _belong_together(train: Folder, test: Folder) -> bool:
    """As `seg_train` and `seg_test` do, and the classes `freight_train` and `test_tube` do not."""
    same_name = roles.read(train.name).rest == roles.read(test.name).rest
    return same_name or bool(_last_names(train) & _last_names(test))


def _train_alone(folder: Folder, doubt: bool) -> list[Split]:
    for child in folder.children:
        if roles.plain(child.name) == "train" and has_classes(child):  # Otherwise it is a class.
            if len(folder.children) == 1:
                return [Split(folder, child, ())]
            if doubt:
                others = ", ".join(
                    other.name for other in folder.children[:10] if other is not child
                )
                raise UserError(
                    f"{folder.path} has {child.name}, but no test folder among: {others}. "
                    f"{STATE_THEM}, {OR_CLASSES}"
                )
    return _train_alone(folder.children[0], doubt) if len(folder.children) == 1 else []


def _last_names(split: Folder) -> set[str]:
    paths = ([p for p in parts if not roles.is_filler(p)] for parts in _paths(split))
    return {parts[-1].casefold() for parts in paths if parts}
