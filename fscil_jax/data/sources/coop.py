"""The data sets that have a split file from CoOp (Zhou et al. 2022), in its layout."""

import json
from dataclasses import replace
from pathlib import Path

from etils import epath

from fscil_jax.core.errors import UserError
from fscil_jax.core.registry import REGISTRY
from fscil_jax.data import class_order
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import folders, spreadsheets
from fscil_jax.data.sources.base import DataSource
from fscil_jax.data.sources.entries import canonical
from fscil_jax.data.sources.layout import Layout

_SPLIT_FILE = "split_zhou_*.json"


class Coop(DataSource):
    """The file alone says which images there are, their classes' names and those classes' order."""

    def open(self, location: epath.Path | None, seed: int, layout: Layout) -> Dataset:
        path = Path(str(location))
        files = [path] if path.match(_SPLIT_FILE) else sorted(path.glob(_SPLIT_FILE))
        if len(files) != 1:
            raise UserError(
                f"{path} has {len(files)} files named {_SPLIT_FILE}. Set data.path to the folder "
                "of one data set, such as caltech-101, or to that file."
            )
        (file,) = files
        try:
            rows = json.loads(spreadsheets.text_of(file))["train"]
            number = {canonical(name.strip()): int(label) for _, label, name in rows}
            image = rows[0][0]
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(f"{file} does not hold CoOp's splits: {error!r}.") from error
        # Each data set has another name for the folder in which the paths start.
        roots = (root for root in sorted(file.parent.iterdir()) if (root / image).is_file())
        if root := None if layout.image_root else next(roots, None):
            layout = layout.model_copy(update={"image_root": root.name})
        dataset = folders.read_list(file, layout, for_run=True)
        order = tuple(sorted(dataset.class_names, key=lambda name: number.get(name, len(number))))
        return replace(class_order.arrange(dataset, order), layout=dataset.layout)


REGISTRY.add_built_in({"coop": Coop})
