"""What `fscil data` prints and draws."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from fscil_jax.core.errors import UserError
from fscil_jax.core.text import aligned, printable
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.pipeline import unreadable
from fscil_jax.data.plan import Plan, used_images

_LISTED = 20
_SIDE, _CAPTION, _MOST_ROWS = 80, 14, 24
_SHOWN = {"train": 6, "test": 3}


@dataclass(frozen=True)
class Survey:
    """`faults` has a sentence for each image that cannot be read."""

    text: str
    faults: list[str]


def survey(plan: Plan, *, opening: bool) -> Survey:
    parts = used_images(plan)
    counts = [np.bincount(part.labels, minlength=plan.classes).tolist() for part in parts]
    classes = [
        (session, name) for session, task in enumerate(plan.tasks) for name in task.class_names
    ]
    rows = [[*both, train, test] for both, train, test in zip(classes, *counts, strict=True)]
    sections = [aligned([["session", "class", "train", "test"], *rows]), plan.describe()]

    doubtful = parts if opening else [_missing_or_empty(part) for part in parts]
    faults = [why for part in doubtful for why in unreadable(part).values()]
    if faults:
        sections.append(
            "\n".join([f"Unreadable images: {len(faults):,}.", *map(printable, faults[:_LISTED])])
        )
    else:
        sections.append(
            "Every image can be read."
            if opening
            else "No file is missing or empty. --open decodes each."
        )
    return Survey("\n\n".join(sections), faults)


def _missing_or_empty(examples: Examples) -> Examples:
    source = examples.source
    items = (source.items[row] if isinstance(source, Listed) else None for row in examples.rows)
    files = (Path(item) if isinstance(item, str) else None for item in items)
    empty = [file is not None and not (file.is_file() and file.stat().st_size) for file in files]
    return examples[np.flatnonzero(empty)]


def draw_sheet(plan: Plan, file: Path) -> None:
    """A row for each of some classes: training images, a gap, and test images."""
    names = [name for task in plan.tasks for name in task.class_names]
    labels = range(0, len(names), -(-len(names) // _MOST_ROWS))
    step = _SIDE + _CAPTION + 4
    sheet = Image.new("RGB", ((sum(_SHOWN.values()) + 1) * _SIDE, len(labels) * step), "white")
    pen, left = ImageDraw.Draw(sheet), 0
    for part, (split, most) in zip(used_images(plan), _SHOWN.items(), strict=True):
        groups = part.positions_by_class()
        for row, label in enumerate(labels):
            pen.text((left, row * step), split if left else ascii(names[label])[1:-1], "black")
            for column, position in enumerate(groups.get(label, ())[:most]):
                sheet.paste(_tile(part, position), (left + column * _SIDE, row * step + _CAPTION))
        left += (most + 1) * _SIDE
    file.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(file)


def _tile(examples: Examples, position: int) -> Image.Image:
    size = _SIDE - 2, _SIDE - 2
    try:
        return ImageOps.pad(examples.source.open(examples.rows[position]), size, color="white")
    except UserError:
        return Image.new("RGB", size, "red")
