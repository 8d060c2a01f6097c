"""Seeded random layouts, in none of which a test image may reach training."""

from pathlib import Path

import numpy as np

from fscil_jax import UserError
from fscil_jax.data.plan import make_plan, used_images
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources.opening import Data
from tests.data.trees import write


def generated(rng):
    """Files and lists in a random layout. A file's name says its class and its true split."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    style, case = (
        pick("{}", "{}_set", "{}set", "birds-{}", "{} images", "{}2017", "data_{}"),
        pick(str, str.upper, str.title),
    )
    words = (
        pick("train", "training", "train", "learn"),
        pick("test", "val", "validation", "testing", "dev", "final"),
    )
    folders = dict(
        zip(("train", "test"), (case(style.format(word)) for word in words), strict=True)
    )
    wrapper, shape = (
        pick("", "archive/", "a/b/"),
        pick(
            "{split}/{name}",
            "{split}/{split}/{name}",
            "{split}/{name}/images",
            "{name}/{split}",
            "{split}",
            "images",
        ),
    )
    files, tables = [], {}
    for split, folder in folders.items():
        place = wrapper + shape
        rows = [
            (f"{place.format(split=folder, name=name)}/{name}-{split}{n}.jpg", name)
            for name in ("owl", "finch", "wren")
            for n in range(3)
        ]
        files += [path for path, _ in rows]
        tables[folder] = rows
    spell = pick(lambda p: p.removeprefix(wrapper), lambda p: Path(p).name, lambda p: Path(p).stem)
    if "{name}" in shape:
        return files, {}
    if pick(True, False):
        return files, {
            f"{wrapper}{folder}.csv": "\n".join(
                ["image,kind", *(f"{spell(p)},{c}" for p, c in rows)]
            )
            for folder, rows in tables.items()
        }
    rows = [f"{spell(p)},{c},{folder}" for folder, rows in tables.items() for p, c in rows]
    return files, {
        f"{wrapper}labels.csv": "\n".join(
            [f"id,label,{'split' if words[0] == 'learn' else pick('split', 'part')}", *rows]
        )
    }


def test_no_test_image_reaches_training_in_any_generated_layout(tmp_path):
    accepted = 0
    for seed in range(400):
        files, tables = generated(np.random.default_rng(seed))
        root = write(tmp_path / str(seed), *files)
        for name, text in tables.items():
            (root / name).write_text(text)
        try:
            plan = make_plan(Data(path=str(root)), Protocol(), 0)
        except UserError:
            continue
        accepted += 1
        for part, split in zip(used_images(plan), ("-train", "-test"), strict=True):
            names = [Path(part.source.items[row]).name for row in part.rows]
            assert len(names) == 9 and all(split in name for name in names), (
                seed,
                files[::9],
                tables,
            )
            classes = [plan.tasks[0].class_names[label] for label in part.labels]
            assert all(
                name.split("-")[0] in own.split("/")
                for name, own in zip(names, classes, strict=True)
            )
    assert accepted > 180  # Half have a split whose name, such as "learn" or "final", says nothing.
