"""Images by class, for a saved learner to learn or to be calibrated on."""

from pathlib import Path

from etils import epath

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Listed
from fscil_jax.data.images import ImageLike
from fscil_jax.data.sources import opening, roles, tree
from fscil_jax.data.sources.layout import Layout


def images_by_class(path: Path, *, held_out: bool = False) -> dict[str, list[ImageLike]]:
    """From one class's folder, or from any layout. With `held_out`, it may not have a split."""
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
    # A class's own subfolders belong to it.
    depths = [len(parts) for parts, f in root.walk() if parts and f.images and f.children]
    dataset = opening.read(epath.Path(path), Layout(class_depth=min(depths, default="auto")))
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
