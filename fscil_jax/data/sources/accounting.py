"""Every file under the data's root is read, is harmless, or stops the run.

The readers take what they understand. This module looks at what they left, and at the names of
the images that would be trained on. It changes nothing: it passes or refuses.
"""

import mimetypes
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import misreadings, roles, spreadsheets, tree
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import STATE_THEM, Layout, names_in, to_ignore
from fscil_jax.data.sources.lists import Description, Index, Reading
from fscil_jax.data.sources.spreadsheets import Table
from fscil_jax.data.sources.tree import Folder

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
_LARGEST_TEXT = 2**25  # Bytes.


def check_folder(
    reading: Reading,
    layout: Layout,
    *,
    trained: Sequence[Folder] = (),
    doubtful: Sequence[Folder] = (),
    tested: Sequence[Folder] = (),
    for_run: bool = True,
    drawing: bool = False,
    settled: bool = False,
) -> None:
    """That the folders `trained` and `tested` on are what they were taken for.

    `doubtful` ones may hide splits, and so may any file, unless the split is `settled`.
    """
    if layout.as_released:
        return
    train = [entry for entry in reading.entries if entry.trains]
    class_of = {} if reading.by_list else {entry.path: entry.class_name for entry in train}
    for table, rows, _ in () if layout.label_column else reading.lists:
        placed = [(class_of.get(path, ""), row) for path, row in rows.items()]
        misreadings.check_labels(table, placed, used=reading.by_list)
    if layout.class_depth != "any":
        for folder in doubtful:
            misreadings.check_folders(folder)
        misreadings.check_masks(train)
    for folder in (*trained, *tested):
        if layout.class_depth == "auto" and not reading.by_list and folder in trained:
            misreadings.check_nesting(folder)
        if for_run:
            _check_left_out(folder, may_be_empty=folder in tested)
    for entry in reading.loose if for_run and layout.class_depth != "any" else ():
        if entry.trains and not misreadings.COVERS.fullmatch(Path(entry.path).name):
            raise UserError(
                f"{entry.path} has no class. Put it in a class folder, or in the list of labels. "
                f"{to_ignore(entry.path)}"
            )
    if loose := reading.loose:
        warn(f"Ignoring {len(loose):,} images that have no class, such as {loose[0].path}.")
    if layout.doubts_split and not settled:
        _check_lists(reading.lists, train, drawing=drawing)
        read = {each.table.file for each in reading.lists}
        unread = [file for file in reading.root.other_files(hidden=True) if file not in read]
        check_files(unread, train, reading.root, drawing=drawing, faults=reading.faults)
        listed = {path for each in reading.lists for path, row in each.rows.items() if row.split}
        check_names([entry for entry in train if drawing or entry.path not in listed])


def check_list(table: Table, entries: list[Entry], layout: Layout, *, drawing: bool) -> None:
    """A list's labels and, before `drawing` a split, its columns, paths and neighbours."""
    places = [entry.path.rpartition(os.sep) for entry in entries]
    if not (layout.label_column or layout.as_released):
        folders = {place: Path(place).name for place in {place for place, _, _ in places}}
        telling = {p: f for p, f in folders.items() if not (roles.is_filler(f) or roles.plain(f))}
        rows = [(telling.get(p, ""), e) for (p, _, _), e in zip(places, entries, strict=True)]
        misreadings.check_labels(table, rows, used=True)
    if drawing and layout.doubts_split:
        _check_columns(table)
        check_names([e._replace(path=e.id.replace("/", " ")) for e in entries])
        beside = [
            file
            for file in sorted(table.file.parent.iterdir())
            if file.is_file() and file != table.file and not tree.is_image_name(file.name)
            if not tree.matches(file, names_in(layout.ignore))
        ]
        listed = Folder("", children=[Folder(place, [name]) for place, _, name in places])
        check_files(beside, entries, listed, drawing=False)


def check_files(
    unread: Collection[Path],
    trained: Sequence[Entry],
    root: Folder,
    *,
    drawing: bool,
    faults: Mapping[Path, str] | None = None,
) -> None:
    """Before `drawing` a split, only harmless files may be unread. Otherwise none may oppose it.

    `faults` says why a list could not be read.
    """
    if not unread:
        return
    index, paths, stems = Index(root), {entry.path for entry in trained}, _stems(root)
    classes = {entry.class_name.rpartition("/")[2] for entry in trained}
    for file in unread:
        text, document = _text(file), bool(_DOCUMENTS.fullmatch(file.name))
        named = roles.may_hold_out(file.stem) or roles.plain(file.parent.name) not in ("", "train")
        if text is None:
            unpacked = tree.suffix(file.name) in _ARCHIVES
            if drawing:
                unpacked &= file.with_name(file.name.partition(".")[0] or file.name).is_dir()
            suspect = not unpacked and (named or (drawing and not _is_extra(file, stems)))
        elif drawing and (named or not document):
            # An image's caption or boxes, unless they speak of testing.
            caption = _is_extra(file, stems) and not roles.may_hold_out(text)
            suspect = named or not (caption or _only_names(classes, file, text, index))
        else:
            # A README may show a few images beside the word "test".
            fewest = max(3, len(paths) // 10) if document and not named else 1
            hinted = named or roles.may_hold_out(text)
            suspect = hinted and len(_named(file, text, index) & paths) >= fewest
        if suspect:
            cause = f" {faults[file]}" if faults and file in faults else ""
            raise UserError(
                f"{file} was not read, and could state which images are for testing.{cause} "
                f"{STATE_THEM}, which take folders and CSV or text lists. {to_ignore(file)}"
            )


def _stems(root: Folder) -> set[str]:
    """Each image's path without its extension."""
    return {f"{f.path}{os.sep}{n.rpartition('.')[0]}" for _, f in root.walk() for n in f.images}


def _is_extra(file: Path, stems: Collection[str]) -> bool:
    """A document, a film, a recording, or what goes with the image of its name."""
    media = (mimetypes.guess_type(file.name)[0] or "").startswith(("video/", "audio/"))
    return media or str(file.with_suffix("")) in stems or bool(_DOCUMENTS.fullmatch(file.name))


def _only_names(classes: Collection[str], file: Path, text: str, index: Index) -> bool:
    """Whether it is a table of the classes, in whatever syntax, with at most a number each."""
    if set(map(str.strip, text.splitlines())) <= {"", *classes}:
        return True
    rest = re.sub(r"\\u([0-9a-f]{4})", lambda code: chr(int(code[1], 16)), text)  # As JSON escapes.
    for name in sorted(classes, key=len, reverse=True):
        before, found, after = rest.partition(name)
        if not found or name.isdecimal():
            return False
        rest = f"{before} {after}"
    few_numbers = len(re.findall(r"\d+", rest)) <= len(classes)
    return few_numbers and not (roles.may_hold_out(rest) or any(_named(file, text, index)))


def _text(file: Path) -> str | None:
    try:
        return spreadsheets.text_of(file) if file.stat().st_size <= _LARGEST_TEXT else None
    except (UserError, OSError):
        return None


def _named(file: Path, text: str, index: Index) -> set[str | None]:
    """The images that a text names, in whatever syntax, unless as training images."""
    cells = {cell.strip() for cell in re.split(r"""["'`,;:|<>=\[\]{}\t\n]""", text)}
    names = {name.replace("\\", "/") for cell in cells for name in (cell, *cell.split())}
    role = roles.read(file.stem).role
    return {
        index.find(Entry(name, "", name.rstrip("."), role))
        for name in names
        if not name.isdecimal() and "train" not in map(roles.plain, name.split("/")[:-2])
    }


def _check_left_out(used: Folder, *, may_be_empty: bool) -> None:
    """Classes and images that would vanish without a word."""
    among_images: set[Path] = set()
    for parts, folder in used.walk():
        for path in (Path(folder.path, name) for name in folder.hidden):
            if path.is_dir() and tree.scan(path).count():
                raise UserError(
                    f"{path} has images, but is hidden. If it is a class, take the dot off its "
                    f"name. {to_ignore(path)}"
                )
        for bare in folder.bare if folder.children and not may_be_empty else ():
            if tree.is_empty(bare.path):
                raise UserError(f"{bare.path} has no images. Add some. {to_ignore(bare.path)}")
        if parts and folder.images:
            among_images.update(Path(folder.path, name) for name in folder.others)
    others = [file for file in used.other_files() if tree.suffix(file.name) not in _ARCHIVES]
    stems = _stems(used) if others else set()
    for file in (file for file in others if not _is_extra(file, stems)):
        unknown = file in among_images and _text(file) is None
        if tree.suffix(file.name) in _UNREADABLE_IMAGES or unknown:
            raise UserError(
                f"{file} cannot be read as an image. If it is one, convert it to JPEG or PNG, with "
                f"that extension. Otherwise set data.ignore='*{file.suffix or file.name}'."
            )


def check_names(trained: Sequence[Entry]) -> None:
    """No image to train on may say in its name that it is for testing."""
    sure, unsure = [], {}
    for entry in trained:
        stem = entry.path.rpartition(os.sep)[2].rpartition(".")[0]
        if not roles.may_hold_out(stem):
            continue
        # A random id such as x7Val9qZk2w spells a word by chance.
        pieces = [roles.words(piece) for piece in re.split(r"[\W_]", stem)]
        own = roles.words(entry.class_name)
        said = [word for piece in pieces if len(piece) <= 3 for word in piece if word not in own]
        if not roles.may_hold_out(" ".join(said)):
            continue
        # In one class alone, `test_rocket_s_1.png` and `scottish_fold_1.png` name a kind of thing.
        compound = len(said) > 1 and set(own) & set(roles.words(stem)[1:2])
        if any(roles.read(word).role not in ("", "train") for word in said) and not compound:
            sure.append(entry)
        unsure[entry.class_name] = entry
    # A vague word such as `query` marks a split only if most classes have it.
    widespread = len(unsure) > max(1, len({entry.class_name for entry in trained}) / 2)
    if suspects := sure or (list(unsure.values()) if widespread else []):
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


def _check_lists(found: list[Description], train: list[Entry], *, drawing: bool) -> None:
    """That the lists which were read leave no doubt about the images to train on."""
    class_of = {entry.path: entry.class_name for entry in train}
    sizes, stems = Counter(class_of.values()), {Path(path).stem for path in class_of if found}
    listed_split = {path for each in found for path, row in each.rows.items() if row.split}
    for table, rows, unmatched in found:
        own = {path: row for path, row in rows.items() if path in class_of}
        held = [row for row in own.values() if not row.trains]
        held += [row for row in unmatched if not row.trains and Path(row.id).stem in stems]
        if held:
            raise UserError(
                f"{table.file} marks {held[0].id} as not for training, but an image of that name "
                f"would be trained on. {STATE_THEM}. {to_ignore(table.file)}"
            )
        partial = len(own) < sum(sizes[name] for name in {class_of[path] for path in own})
        hinted = roles.may_hold_out(table.file.stem) and not listed_split.issuperset(own)
        if (drawing and partial) or (hinted and (drawing or partial)):
            raise UserError(
                f"{table.file} singles out some images, so it may state a split. "
                f"{STATE_THEM}. {to_ignore(table.file)}"
            )
        for heading, at in table.unread().items():
            if own and not drawing and "split" not in table.columns and roles.may_hold_out(heading):
                check_column(heading, table.column(at), table.column(0), table.file)
        if drawing and own:
            _check_columns(table)


def _check_columns(table: Table) -> None:
    at = table.columns.get("label")
    folders = (re.split(r"[/\\]", path)[-2:-1] for path in table.column(table.columns["path"]))
    labels = list(map(str, folders)) if at is None else table.column(at)
    for heading, other in table.unread().items():
        check_column(heading, table.column(other), labels, table.file)
