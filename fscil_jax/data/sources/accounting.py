"""Every file under the data's root is read, is harmless, or stops the run.

The readers take what they understand. This module looks at what they left, and at the names of
the images that would be trained on. It changes nothing: it passes or refuses.
"""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import roles, spreadsheets, tree
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.lists import Index
from fscil_jax.data.sources.tree import Folder

STATE_THEM = "State the splits with data.train_path and data.test_path"
_OR_CLASSES = "or set data.class_depth=any if these folders are classes."
_OR_NO_SPLIT = "or set data.split_column=none if it states no split."

_DOCUMENTS = re.compile(
    r"(.*[-_. ])?(read.?me|licen[cs]es?|copying|copyright|notice|citation|changelog|authors"
    r"|attributions?|notes|\w*sums|submission)([-_. ][^.]*)?(\.(txt|md|rst|pdf|html|rtf|cff|bib))?"
    r"|.*submission.*\.csv|dataset_infos?\.json|\.(git\w*|\w*ignore|directory|hidden)"
    r"|.*\.(md|ini|xmp|aae|url|lnk|webloc)",
    re.IGNORECASE,
)
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_UNREADABLE_IMAGES = ".heic .heif .dng .cr2 .cr3 .nef .arw .raw .svg .psd .jxl .jp2 .dcm".split()  # noqa: SIM905
_COVERS = re.compile(r"(folder|cover|albumart.*)\.\w+", re.IGNORECASE)
_LARGEST_TEXT = 2**25  # Bytes.


def to_ignore(path: str | Path) -> str:
    """The end of a refusal. A comma would divide the pattern."""
    pattern = glob.escape(Path(path).name).replace(",", "?")
    return f"If it is no part of the data, move it or set data.ignore='{pattern}'."


def check_files(
    unread: Iterable[Path],
    trained: Sequence[Entry],
    index: Index | None,
    *,
    drawing: bool,
    faults: Mapping[Path, str] | None = None,
) -> None:
    """Before `drawing` a split, only documents may be unread. Otherwise none may contradict it.

    `faults` says why a list could not be read.
    """
    paths = {entry.path for entry in trained}
    classes = {entry.class_name.rpartition("/")[2] for entry in trained}
    for file in unread:
        text, document = _text(file), bool(_DOCUMENTS.fullmatch(file.name))
        named = roles.may_hold_out(file.stem) or roles.plain(file.parent.name) not in ("", "train")
        if drawing and (named or not document):
            suspect = (
                text is None
                or named
                or not set(map(str.strip, text.splitlines())) <= {"", *classes}
            )
        elif text is None:
            suspect = named and tree.suffix(file.name) not in _ARCHIVES
        else:
            # A README may show a few images beside the word "test".
            fewest = max(3, len(paths) // 10) if document and not named else 1
            suspect = (named or roles.may_hold_out(text)) and len(
                _named(file, text, index) & paths
            ) >= fewest
        if suspect:
            cause = f" {faults[file]}" if faults and file in faults else ""
            raise UserError(
                f"{file} was not read, and could state which images are for testing.{cause} "
                f"{STATE_THEM}, which take folders and CSV or text lists. {to_ignore(file)}"
            )


def _text(file: Path) -> str | None:
    try:
        return spreadsheets.text_of(file) if file.stat().st_size <= _LARGEST_TEXT else None
    except (UserError, OSError):
        return None


def _named(file: Path, text: str, index: Index | None) -> set[str | None]:
    """The images that a text names, in whatever syntax, unless as training images."""
    cells = {cell.strip() for cell in re.split(r"""["'`,;:|<>=\[\]{}\t\n]""", text)}
    names = {name.replace("\\", "/") for cell in cells for name in (cell, *cell.split())}
    role = roles.read(file.stem).role
    return {
        index.find(Entry(name, "", name.rstrip("."), role))
        for name in names
        if index and not name.isdecimal() and "train" not in map(roles.plain, name.split("/")[:-2])
    }


def check_left_out(trained: Folder) -> None:
    """Classes and images that would vanish without a word."""
    for _, folder in trained.walk():
        for path in (Path(folder.path, name) for name in folder.hidden):
            if path.is_dir() and tree.scan(path).count():
                raise UserError(
                    f"{path} has images, but is hidden. If it is a class, take the dot off its "
                    f"name. {to_ignore(path)}"
                )
        for bare in folder.bare if folder.children else ():
            if tree.is_empty(bare.path):
                raise UserError(f"{bare.path} has no images. Add some. {to_ignore(bare.path)}")
    for file in trained.other_files():
        if tree.suffix(file.name) in _UNREADABLE_IMAGES:
            raise UserError(
                f"{file} is in an image format that cannot be read. Convert such files to JPEG or "
                f"PNG, or set data.ignore='*{file.suffix}'."
            )


def check_unlabelled(loose: Iterable[Entry]) -> None:
    for entry in loose:
        if entry.trains and not _COVERS.fullmatch(Path(entry.path).name):
            raise UserError(
                f"{entry.path} has no class. Put it in a class folder, or in the list of labels. "
                f"{to_ignore(entry.path)}"
            )


def check_names(trained: Sequence[Entry]) -> None:
    """No image to train on may say in its name that it is for testing."""
    sure, unsure = [], {}
    for entry in trained:
        stem = entry.path.rpartition(os.sep)[2].rpartition(".")[0]
        if not roles.may_hold_out(stem):
            continue
        own = roles.words(entry.class_name)
        said = [word for word in roles.words(stem) if word not in own]
        if not roles.may_hold_out(" ".join(said)):
            continue
        # In one class alone, `test_rocket_s_1.png` and `scottish_fold_1.png` name a kind of thing.
        compound = len(said) > 1 and set(own) & set(roles.words(stem)[1:2])
        if any(roles.read(word).role not in ("", "train") for word in said) and not compound:
            sure.append(entry)
        unsure[entry.class_name] = entry
    if suspects := sure or (list(unsure.values()) if len(unsure) > 1 else []):
        raise UserError(
            f"The name of {suspects[0].path} may mark it as a test image, but it would be trained "
            f"on. {STATE_THEM}, {_OR_NO_SPLIT}"
        )


def check_column(
    heading: str, values: Sequence[object], labels: Sequence[object], file: Path
) -> None:
    """Before drawing a split: a column that sorts the images of a class into a few groups."""
    kinds, pairs = set(values), set(zip(values, labels, strict=True))
    grouping = len(set(labels)) < len(pairs) and len(kinds) <= min(10, len(values) / 2)
    if len(kinds) > 1 and (grouping or roles.may_hold_out(heading)):
        raise UserError(
            f"The column {heading} of {file} was not read, and could state a split. Name it with "
            f"data.split_column if it holds train and test, {_OR_NO_SPLIT}"
        )


def check_folders(trained: Folder) -> None:
    """Folders that would be classes, and look like splits."""
    leaves = {parts for parts, folder in trained.walk() if parts and folder.images}
    plain_names = {
        roles.read(parts[-1]).rest for parts in leaves if not roles.may_hold_out(parts[-1])
    }
    for parts, folder in trained.walk():
        role, rest = roles.read(folder.name)
        rest = tuple(word for word in rest if not (roles.may_hold_out(word) or word == "out"))
        unlike_a_class = not rest or rest in plain_names or (role and folder.children)
        if parts and roles.may_hold_out(folder.name) and unlike_a_class:
            raise UserError(
                f"{folder.path} looks like test images, but lies among those to train on. "
                f"{STATE_THEM}, {_OR_CLASSES}"
            )
    by_parent: dict[tuple[str, ...], set[str]] = {}
    for parts in sorted(leaves):
        last = max((at for at, part in enumerate(parts) if not roles.is_filler(part)), default=0)
        if not re.fullmatch(r"character\d\d", parts[last]):  # Omniglot's alphabets all have these.
            by_parent.setdefault(parts[:last], set()).add(parts[last].casefold())
    counts = Counter(name for names in by_parent.values() for name in names)
    for parent, names in by_parent.items():
        if len(shared := {name for name in names if counts[name] > 1}) > max(1, len(names) / 2):
            other = next(p for p, own in by_parent.items() if p != parent and own & shared)
            raise UserError(
                f"{Path(trained.path, *parent)} and {Path(trained.path, *other)} hold classes of "
                f"the same names, so they may be splits. {STATE_THEM}, {_OR_CLASSES}"
            )


def check_nesting(trained: Folder) -> None:
    """Folders that could be classes of their own, or parts of one, or neither."""
    for parts, folder in trained.walk():
        others = [c for c in folder.children if not (c.images and c.name.lower() == "images")]
        if 0 < len(others) < len(folder.children):
            raise UserError(
                f"{others[0].path} lies beside a folder named images, so it may be no class. "
                f"Set data.class_depth=any if it is one. {to_ignore(others[0].path)}"
            )
        if parts and folder.children and not all(map(_COVERS.fullmatch, folder.images)):
            raise UserError(
                f"{folder.path} has images and also folders, such as {folder.children[0].name}. "
                f"Set data.class_depth={len(parts)} to make it one class, or data.class_depth=any "
                f"to make each a class. {to_ignore(folder.children[0].path)}"
            )


def _unmasked(name: str) -> list[str]:
    """Its words and numbers, but for those such as `mask` and `images`."""
    words = [w for w in roles.words(name) if not (w in roles.MASKS or roles.is_filler(w))]
    return words + re.findall(r"\d+", name)


def check_masks(entries: Collection[Entry]) -> None:
    """An image whose path is another's, but for a word such as `mask`, is no photo."""

    def key(entry: Entry, levels_up: int) -> tuple[object, ...]:
        *folders, name = Path(entry.path).parts
        words = (w for part in folders[: max(0, len(folders) - levels_up)] for w in _unmasked(part))
        return *dict.fromkeys(words), *_unmasked(name.rpartition(".")[0])

    marked = [entry for entry in entries if roles.says_mask(entry.id)]
    others = (entry for entry in entries if marked and not roles.says_mask(entry.id))
    photos = {key(entry, 0): entry for entry in others}
    # Names that are unique across several classes tell an image wherever it lies.
    by_name = {key(entry, len(entry.path)): entry for entry in photos.values()}
    if len(by_name) == len(photos) and len({entry.class_name for entry in photos.values()}) > 1:
        photos |= by_name
    for entry in marked:
        # Inside a class's folder, the folder of masks may be named for anything: `lung masks`.
        keys = (key(entry, levels) for levels in (0, 1, len(entry.path)))
        if photo := next(filter(None, map(photos.get, keys)), None):
            part = next(filter(roles.says_mask, entry.id.split("/")))
            raise UserError(
                f"{entry.path} looks like a mask of {photo.path}. Leave masks out with a pattern, "
                f"such as data.ignore='{re.sub(r'[0-9,]+', '*', glob.escape(part))}', {_OR_CLASSES}"
            )
