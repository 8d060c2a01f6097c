"""The commands that make a new learner, or an exported model, from a saved run."""

from pathlib import Path

import click

import fscil_jax
from fscil_jax.cli.command import Command, run_argument, session_option
from fscil_jax.core.console import say
from fscil_jax.core.errors import UserError
from fscil_jax.core.paths import check_writable, expanded

_out_option = click.option("--out", required=True, metavar="NEW", help="A new folder.")


@click.command(cls=Command)
@run_argument
@click.argument("shots", metavar="[FOLDER]", required=False)
@_out_option
@click.option("--extend", is_flag=True, help="Give a class that it knows these images too.")
@click.option("--name", "names", multiple=True, help="One more class, by its name alone.")
@click.option("--description", multiple=True, help="A sentence about the one new class.")
@click.option("--descriptions", metavar="FILE", help="A CSV or JSON file of classes and sentences.")
@click.option("--readable", metavar="FILE", help="A CSV or JSON file of classes and their names.")
@session_option
def add(
    folder: str,
    shots: str | None,
    out: str,
    extend: bool,
    names: tuple[str, ...],
    description: tuple[str, ...],
    descriptions: str | None,
    readable: str | None,
    session: int | None,
) -> None:
    """Teach new classes from class folders, one class's folder, or a CSV of paths and labels.

    A head that uses names also learns a class from --name, which may be repeated.
    """
    from fscil_jax.data.sources.classes import images_by_class
    from fscil_jax.learner.given import known_as

    if not (shots or names):
        raise UserError("Name a FOLDER of images, or give a class by its --name.")
    learner = _to_change(folder, session, out)
    given = images_by_class(expanded(shots)) if shots else {}
    known = {name: given[name] for name in given if extend and known_as(name, learner.class_names)}
    new = {name: images for name, images in given.items() if name not in known}
    new |= {name: [] for name in names if not known_as(name, new)}
    if description and (descriptions or len(new) != 1):
        raise UserError("--description is for one new class. For others, use --descriptions FILE.")
    if new:
        described = dict.fromkeys(new, description) if description else descriptions
        learner = learner.add_classes(new, readable=readable, descriptions=described)
    elif readable or descriptions:
        raise UserError("--readable and --descriptions are for new classes, and none is new.")
    (learner.add_shots(known) if known else learner).save(out)
    for verb, classes in {"Added": new, "Extended": known}.items():
        if counts := ", ".join(f"{name} ({len(images)})" for name, images in classes.items()):
            say(f"{verb}, with their numbers of images: {counts}.")
    say(f"{out} knows {len(learner.class_names)} classes.")


@click.command(cls=Command)
@run_argument
@click.argument("names", metavar="CLASS...", nargs=-1, required=True)
@_out_option
@session_option
def remove(folder: str, names: tuple[str, ...], out: str, session: int | None) -> None:
    """Save a learner without these classes."""
    (learner := _to_change(folder, session, out).remove_classes(names)).save(out)
    say(f"{out} knows {len(learner.class_names)} classes.")


@click.command(cls=Command)
@run_argument
@click.argument("held_out", metavar="FOLDER")
@_out_option
@session_option
def calibrate(folder: str, held_out: str, out: str, session: int | None) -> None:
    """Fit the probabilities to class folders, or a CSV, of images that the run has never seen."""
    from fscil_jax.data.sources.classes import images_by_class

    learner = _to_change(folder, session, out)
    images = images_by_class(expanded(held_out), held_out=True)
    learner.calibrate(images).save(out)
    say(f"{out} is calibrated on {sum(map(len, images.values())):,} images.")


@click.command(cls=Command)
@run_argument
@click.option("--out", required=True, metavar="FILE", help="A new .jaxexport or .onnx file.")
@session_option
def export(folder: str, out: str, session: int | None) -> None:
    """Write a model that runs without this package."""
    fscil_jax.load(folder, session).export(expanded(out))
    say(f"Wrote {out}. Its class names and preprocessing are in {Path(out).with_suffix('.json')}.")


def _to_change(folder: str, session: int | None, out: str) -> "fscil_jax.Learner":
    from fscil_jax.storage.run_folder import RunFolder

    RunFolder(out).check_vacant()
    check_writable(out)
    return fscil_jax.load(folder, session)


COMMANDS = add, remove, calibrate, export
