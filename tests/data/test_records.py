import json
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath

from fscil_jax import UserError
from fscil_jax.cli import main
from fscil_jax.data.identity import fingerprint
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.plan import make_plan
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources import records
from fscil_jax.data.sources.opening import Data, open_dataset
from fscil_jax.data.views import View
from tests.data.trees import write_cifar
from tests.support import assert_same_checkpoints, picture, run, write_classes


def test_prepared_data_gives_the_same_run_as_its_source(photos, finished, tmp_path):
    assert main(["prepare", str(photos), "--out", str(tmp_path / "prepared")]) == 0
    assert run(tmp_path / "prepared", tmp_path / "run") == json.loads(
        (finished / "results.json").read_text()
    )
    assert_same_checkpoints(tmp_path / "run", finished)
    assert "tensorflow" not in sys.modules
    assert main(["prepare", str(photos), "--out", str(tmp_path / "prepared")]) == 1


@pytest.mark.parametrize("kind", ["unsplit", "cifar"])
@pytest.mark.slow
def test_prepared_in_a_bucket(tmp_path, bucket, kind):
    if kind == "cifar":
        source = write_cifar(tmp_path / "data", np.arange(200) % 100, np.arange(100))
    else:
        source = write_classes(tmp_path / "data", splits=[("", 7)])
    records.write(open_dataset(Data(path=str(source))), bucket / kind)
    plans = [
        make_plan(Data(path=str(path)), Protocol(), 0).tasks for path in (source, bucket / kind)
    ]
    assert fingerprint(plans[0]) == fingerprint(plans[1])
    workers = int(kind == "cifar")
    first, second = (
        next(Loader(View(size=20), n).single_pass(plan[1].train, 8))
        for plan, n in zip(plans, (0, workers), strict=True)
    )
    np.testing.assert_array_equal(first.pixels, second.pixels)


class Foreign(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    """Shaped like TFDS's own: two labels, a nested file name, and a test split without labels."""

    VERSION = tfds.core.Version("3.0.2")

    def _info(self):
        features = {
            "image": tfds.features.Image(encoding_format="png"),
            "image/filename": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=["owl", "heron"]),
            "coarse_label": tfds.features.ClassLabel(names=["bird"]),
        }
        return records._OfflineInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in ("train", "test", "validation")}

    def _generate_examples(self, split):
        from PIL import Image

        for i in range(4):
            label = -1 if split == "test" else i % 2
            yield (
                i,
                {
                    "image": Image.fromarray(picture(i, 0)),
                    "image/filename": f"{split}{i}",
                    "label": label,
                    "coarse_label": 0,
                },
            )


def test_someone_else_s_data_set(tmp_path):
    builder = Foreign(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    dataset = open_dataset(Data(path=str(tmp_path / "foreign")))
    test = dataset.test.in_order()
    assert dataset.class_names == ("owl", "heron")
    assert test.ids.tolist() == ["validation0", "validation2", "validation1", "validation3"]
    np.testing.assert_array_equal(test.source.open(test.rows[1]), picture(2, 0))


def test_a_damaged_source_leaves_no_prepared_data(tmp_path):
    (write_classes(tmp_path / "data") / "test/class 3/1.png").write_text("broken")
    with pytest.raises(UserError, match=r"class 3/1\.png is damaged"):
        records.write(open_dataset(Data(path=str(tmp_path / "data"))), epath.Path(tmp_path / "out"))
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
