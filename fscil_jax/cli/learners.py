"""The commands that use or change a saved learner."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from etils import epath
from scipy.special import softmax

from fscil_jax import paths
from fscil_jax.cli import printing
from fscil_jax.console import say, warn
from fscil_jax.data import inspection
from fscil_jax.data.dataset import Examples, Listed
from fscil_jax.data.images import ImageLike
from fscil_jax.data.sources import opening, roles, tree
from fscil_jax.data.sources.layout import Layout
from fscil_jax.errors import UserError
from fscil_jax.learner.given import known_as
from fscil_jax.learner.learner import Learner, load
from fscil_jax.paths import expanded
from fscil_jax.storage.files import PARTIAL, write, writing
from fscil_jax.storage.run_folder import RunFolder
from fscil_jax.text import printable
from fscil_jax.training import devices


def predict(
    folder: str,
    images: list[str],
    top: int,
    layout: str,
    probabilities: bool,
    or_none: bool,
    session: int | None,
) -> None:
    files = [path for given in images for path in _files_of(given)]
    devices.use_cpu_cores(min(len(files), 8))
    learner, measure = load(folder, session), "probability" if probabilities else "score"
    least = learner.threshold if or_none else -np.inf
    temperature = learner.temperature if probabilities else None
    faults = inspection.unreadable(Examples.of(Listed(files), [0] * len(files), files))
    good = [file for position, file in enumerate(files) if position not in faults]
    scores = learner.scores(good)
    values = softmax(scores.astype(float) / temperature, axis=1) if temperature else scores
    ranked = printing.rank(good, values, learner.class_names, top, measure)
    for position in np.flatnonzero(scores.max(axis=1) < least):
        ranked[position]["predictions"] = []
    print(printing.format_predictions(ranked, layout, measure) if good else "", end="")
    if faults:
        say("\n".join(faults.values()))
        raise UserError(f"Images that could not be read: {len(faults):,} of {len(files):,}.")


def embed(folder: str, images: list[str], out: str, session: int | None) -> None:
    check_new_file(out, "--out", ".npy")
    files = [path for given in images for path in _files_of(given)]
    devices.use_cpu_cores(min(len(files), 8))
    np.save(contents := io.BytesIO(), load(folder, session).embed(files))
    with _new_file(out, contents.getvalue()):
        print("\n".join(map(printable, files)), flush=True)


def add(folder: str, shots: str, out: str, extend: bool, session: int | None) -> None:
    learner, given = _to_change(folder, session, out), _class_images(expanded(shots))
    known = {name: given[name] for name in given if extend and known_as(name, learner.class_names)}
    if new := {name: images for name, images in given.items() if name not in known}:
        learner = learner.add_classes(new)
    (learner.add_shots(known) if known else learner).save(out)
    for verb, classes in {"Added": new, "Extended": known}.items():
        if counts := ", ".join(f"{name} ({len(images)})" for name, images in classes.items()):
            say(f"{verb}, with their numbers of images: {counts}.")
    say(f"{out} knows {len(learner.class_names)} classes.")


def remove(folder: str, names: list[str], out: str, session: int | None) -> None:
    (learner := _to_change(folder, session, out).remove_classes(names)).save(out)
    say(f"{out} knows {len(learner.class_names)} classes.")


def calibrate(folder: str, held_out: str, out: str, session: int | None) -> None:
    learner = _to_change(folder, session, out)
    images = _class_images(expanded(held_out), held_out=True)
    learner.calibrate(images).save(out)
    say(f"{out} is calibrated on {sum(map(len, images.values())):,} images.")


def export(folder: str, out: str, session: int | None) -> None:
    load(folder, session).export(expanded(out))
    say(f"Wrote {out}. Its class names and preprocessing are in {Path(out).with_suffix('.json')}.")


def explain(
    folder: str,
    image: str,
    class_name: str | None,
    top: int,
    out: str | None,
    as_json: bool,
    session: int | None,
) -> None:
    if out:
        check_new_file(out, "--out", ".png", ".pdf")
    why = load(folder, session).explain(image, class_name)
    text = json.dumps(why.to_json(), indent=1) if as_json else printing.format_explanation(why, top)
    if not out:
        print(text)
        return
    from fscil_jax import analysis  # matplotlib is slow to import.

    analysis.plot(why).savefig(contents := io.BytesIO(), format=Path(out).suffix[1:], dpi=200)
    with _new_file(out, contents.getvalue()):
        print(text, flush=True)


@contextmanager
def _new_file(out: str, contents: bytes) -> Iterator[None]:
    """It stays only if all goes well, since a command that finds it there is refused."""
    path = expanded(out)
    try:
        with writing(epath.Path(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
        write(epath.Path(path), contents)
        yield
    except BaseException:
        for left in filter(Path.exists, (path, Path(f"{path}{PARTIAL}"))):
            left.unlink()
        raise


def _to_change(folder: str, session: int | None, out: str) -> Learner:
    RunFolder(out).check_vacant()
    paths.check_writable(out)
    return load(folder, session)


def check_new_file(path: str, flag: str, *suffixes: str) -> None:
    # Never over a file that exists, which could be one of the photos.
    if Path(path).suffix.lower() not in suffixes or expanded(path).exists():
        raise UserError(
            f"{flag} must name a new {' or '.join(suffixes)} file, which {path} is not."
        )
    paths.check_writable(path)


def _files_of(path: str) -> list[str]:
    return list(map(str, tree.images_below(Path(path)))) if Path(path).is_dir() else [path]


def _class_images(path: Path, *, held_out: bool = False) -> dict[str, list[ImageLike]]:
    if not path.exists():
        raise UserError(
            f"There is no {path}. Name a folder that holds one folder of images a class."
        )
    root = tree.scan(path) if path.is_dir() else tree.Folder(str(path))
    # A stray picture beside several fuller class folders does not make them one class.
    stray = len(root.children) > 1 and len(root.images) < min(c.count() for c in root.children)
    listed = any(tree.suffix(name) in (".csv", ".jsonl") for name in root.others)
    if root.images and not (stray or listed or any(roles.plain(c.name) for c in root.children)):
        return {path.resolve().name: list(tree.images_below(path))}
    mixed = any(child.images and child.children for child in root.children)
    dataset = opening.read(epath.Path(path), Layout(class_depth=1 if mixed else "auto"))
    if dataset.test is not None and held_out:
        raise UserError(
            f"{path} has both training and test images. Name one folder of class folders, whose "
            "images the learner has not seen and will not be tested on."
        )
    if dataset.test is not None:
        warn(f"Learning from the training images in {path}, and not from its test images.")
    train = dataset.train.in_order()
    source = train.source
    image = source.items.__getitem__ if isinstance(source, Listed) else source.open
    return {
        dataset.class_names[label]: [image(row) for row in train.rows[positions]]
        for label, positions in train.positions_by_class().items()
    }
