"""The commands that use a saved run."""

import io
import json
from collections.abc import Iterable
from pathlib import Path

import click

import fscil_jax
from fscil_jax.cli.command import POSITIVE, Command, layout_options, run_argument, session_option
from fscil_jax.core.errors import UserError
from fscil_jax.core.text import printable

_images_argument = click.argument("images", metavar="IMAGE...", nargs=-1, required=True)


@click.command(cls=Command)
@run_argument
@_images_argument
@click.option("--top", type=POSITIVE, default=5, metavar="K", help="Classes to list. By default 5.")
@layout_options(
    csv="Print rows of image, rank, class and score.",
    json="Print a list of {image, predictions: [{class, score}]}.",
)
@click.option("--probabilities", is_flag=True, help="Print these in place of scores.")
@click.option("--or-none", is_flag=True, help="List no class for an image that fits none well.")
@session_option
def predict(
    folder: str,
    images: tuple[str, ...],
    top: int,
    layout: str,
    probabilities: bool,
    or_none: bool,
    session: int | None,
) -> None:
    """Print each image's best classes. A folder stands for all images below it.

    An image that cannot be read is named, the others are printed, and the exit status is 1.
    """
    import numpy as np
    from scipy.special import softmax

    from fscil_jax.cli import printing
    from fscil_jax.data.pipeline import unreadable
    from fscil_jax.learner import given

    files = _image_files(images)
    learner, measure = fscil_jax.load(folder, session), "probability" if probabilities else "score"
    least = learner.threshold if or_none else -np.inf
    temperature = learner.temperature if probabilities else None
    faults = unreadable(given.unlabelled(files))
    good = [file for position, file in enumerate(files) if position not in faults]
    scores = learner.scores(good)
    values = softmax(scores.astype(float) / temperature, axis=1) if temperature else scores
    ranked = printing.rank(good, values, learner.class_names, top, measure)
    for position in np.flatnonzero(scores.max(axis=1) < least):
        ranked[position]["predictions"] = []
    print(printing.format_predictions(ranked, layout, measure) if good else "", end="")
    if faults:
        count = f"Images that could not be read: {len(faults):,} of {len(files):,}."
        raise UserError("\n".join([count, *faults.values()]))


@click.command(cls=Command)
@run_argument
@_images_argument
@click.option("--out", required=True, metavar="FILE", help="A new .npy file.")
@session_option
def embed(folder: str, images: tuple[str, ...], out: str, session: int | None) -> None:
    """Save the images' pooled features, and print the images in the order of the rows."""
    import numpy as np

    from fscil_jax.cli import outputs

    outputs.check_new_file(out, "--out", ".npy")
    files = _image_files(images)
    np.save(contents := io.BytesIO(), fscil_jax.load(folder, session).embed(files))
    with outputs.new_file(out, contents.getvalue()):
        print("\n".join(map(printable, files)), flush=True)


@click.command(cls=Command)
@run_argument
@click.argument("image")
@click.option("--class", "class_name", metavar="NAME", help="By default the predicted class.")
@click.option("--top", type=POSITIVE, default=5, metavar="K", help="Primitives to list.")
@click.option("--out", metavar="FILE", help="Draw the heat map in a new PNG or PDF file.")
@click.option("--json", "as_json", is_flag=True, help="Print it all as JSON.")
@session_option
def explain(
    folder: str,
    image: str,
    class_name: str | None,
    top: int,
    out: str | None,
    as_json: bool,
    session: int | None,
) -> None:
    """Take an image's score apart by patch and by primitive."""
    from fscil_jax.cli import outputs, printing

    if out:
        outputs.check_new_file(out, "--out", ".png", ".pdf")
    why = fscil_jax.load(folder, session).explain(image, class_name)
    text = json.dumps(why.to_json(), indent=1) if as_json else printing.format_explanation(why, top)
    if not out:
        print(text)
        return
    from fscil_jax import analysis  # matplotlib is slow to import.

    analysis.plot(why).savefig(contents := io.BytesIO(), format=Path(out).suffix[1:], dpi=200)
    with outputs.new_file(out, contents.getvalue()):
        print(text, flush=True)


def _image_files(images: Iterable[str]) -> list[str]:
    """Also gives the work as many cores as it has images for."""
    from fscil_jax.data.sources.tree import images_below
    from fscil_jax.training import devices

    found = (images_below(Path(path)) if Path(path).is_dir() else [path] for path in images)
    files = [str(file) for some in found for file in some]
    devices.use_cpu_cores(min(len(files), 8))
    return files


COMMANDS = predict, embed, explain
