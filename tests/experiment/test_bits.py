import json

import numpy as np
from PIL import Image

from tests.support import picture, run, save


def test_a_run_records_the_depth_of_its_16_bit_images_and_can_be_repeated(tmp_path):
    for label, index in np.ndindex(2, 5):
        levels = picture(label, index)[..., 0].astype(np.uint16) * (16 if index else 1)
        save(Image.fromarray(levels), tmp_path / f"data/{label}/{index}.png")
    fields = {"train.epochs": 0, "head": "prototype"}
    fields |= {"protocol.base_classes": 2, "protocol.sessions": 0}
    first = run(tmp_path / "data", tmp_path / "run", **fields)
    assert json.loads((tmp_path / "run/run.json").read_text())["config"]["view"]["bits"] == 12
    assert run(tmp_path / "data", tmp_path / "run", **fields) == first
