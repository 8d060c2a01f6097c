import numpy as np
import pytest

from fscil_jax import UserError
from fscil_jax.data.cache import RowCache
from fscil_jax.data.identity import fingerprint
from fscil_jax.data.order import Order
from fscil_jax.data.pipeline import Loader
from fscil_jax.data.plan import make_plan
from fscil_jax.data.protocol import Protocol, class_counts
from fscil_jax.data.sources import digits
from fscil_jax.data.sources.opening import Data, open_dataset
from fscil_jax.data.views import View
from tests.support import write_classes


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listing(path):
    dataset = open_dataset(Data(path=str(path)))
    parts = [part.in_order() for part in (dataset.train, dataset.test) if part]
    return [
        [(dataset.class_names[label], name) for label, name in zip(p.labels, p.ids, strict=True)]
        for p in parts
    ]


def test_untidy_folders(tmp_path):
    clutter = (
        ".DS_Store",
        "鷺 grey/._a.JPG",
        "鷺 grey/Thumbs.db",
        "__MACOSX/x/a.jpg",
        "鷺 grey/notes.txt",
        ".cache/b.png",
    )
    touch(tmp_path, "鷺 grey/a.JPG", "cafe\u0301/b c.Png", "birds/owl/c.webp", *clutter)
    assert listing(tmp_path) == [
        [("birds/owl", "birds/owl/c.webp"), ("café", "café/b c.Png"), ("鷺 grey", "鷺 grey/a.JPG")]
    ]


def test_splits_in_any_case_and_inside_a_wrapper(tmp_path):
    touch(tmp_path / "wrapper", "Train/a/1.jpg", "VAL/a/2.jpg")
    assert listing(tmp_path) == [[("a", "train/a/1.jpg")], [("a", "test/a/2.jpg")]]


def test_a_test_class_in_another_letter_case_is_the_same_class(tmp_path):
    assert listing(touch(tmp_path, "train/cat/1.jpg", "test/Cat/1.jpg"))[1] == [
        ("cat", "test/Cat/1.jpg")
    ]


def test_a_split_column_is_known_by_its_values(tmp_path):
    touch(tmp_path, "1.jpg", "2.jpg")
    (tmp_path / "list.csv").write_text("file;class;partition\n1.jpg;a;Train\n2.jpg;a;test")
    assert listing(tmp_path / "list.csv") == [[("a", "1.jpg")], [("a", "2.jpg")]]


def test_a_class_may_be_called_train(tmp_path):
    assert listing(touch(tmp_path, "bus/1.jpg", "train/2.jpg")) == [
        [("bus", "bus/1.jpg"), ("train", "train/2.jpg")]
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.jpg"], "no class folders"),
        (["train/a/1.jpg", "dev/a/2.jpg"], "no test folder among: dev"),
        (["a/1.heic", "b/2.HEIC"], r"2 \.heic"),
        (["train/cat/1.jpg", "test/cats/1.jpg"], "no training images: cats"),
    ],
)
def test_unusable_folders(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        listing(touch(tmp_path, *names))


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/1.jpg,grey heron\nx/2.jpg,owl\n",
        "\ufeffLabel;File Name;\r\ngrey heron;x\\1.jpg;\r\n;;\r\nowl;.\\x\\2.jpg;\r\n",
        'My birds, 2026\n\n"id"\t"CLASS"\t"image"\n1\t" grey heron "\tx/1.jpg\n2\towl\tx/2.jpg',
        "x/1.jpg, grey\xa0heron\nx/2.jpg, owl\nx/2.jpg, owl\n",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, text):
    (touch(tmp_path, "x/1.jpg", "x/2.jpg") / "list.CSV").write_bytes(text.encode())
    assert listing(tmp_path / "list.CSV") == [[("grey heron", "x/1.jpg"), ("owl", "x/2.jpg")]]
    assert open_dataset(Data(path=str(tmp_path / "list.CSV"))).train.source.items[0] == str(
        tmp_path / "x/1.jpg"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_list_reads_the_same_in_each_encoding(tmp_path, encoding):
    (touch(tmp_path, "a9_X0€9.jpg") / "list.csv").write_text("a9_X0€9.jpg,Š", encoding)
    assert listing(tmp_path / "list.csv") == [[("Š", "a9_X0€9.jpg")]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"path,split\n1.jpg,train", "needs a header"),
        (b"path,label\n1.jpg,", "Line 2 .* has no label"),
        (b"path,label\n1.jpg,heron, grey", "Line 2 .* more cells"),
        (b"path,label\n1.jpg,owl\n2.jpg,Owl", "Line 3 .* Spell them alike"),
        (b"path,label,split\n1.jpg,owl,train\n1.jpg,owl,test", "Line 3 .* than line 2"),
        (b"path,label,split\n1.jpg,owl,dev", "Write train or test"),
        (b"path,label\n1.jpg,\x81\x00", "CSV UTF-8"),
    ],
)
def test_an_ambiguous_csv_is_refused(tmp_path, text, message):
    (touch(tmp_path, "1.jpg") / "list.csv").write_bytes(text)
    with pytest.raises(UserError, match=message):
        listing(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("classes", "counts"),
    [(2, [2]), (5, [3, 1, 1]), (10, [6, 2, 2]), (100, [60] + [5] * 8), (136, [86] + [5] * 10)],
)
def test_the_protocol_suits_the_data(classes, counts):
    assert class_counts(Protocol(), classes) == counts


def test_a_new_draw_of_shots_never_moves_the_split(tmp_path):
    data = Data(path=str(write_classes(tmp_path, splits=[("", 10)])))
    draws = [make_plan(data, Protocol(), seed).tasks for seed in (0, 0, 1)]
    assert fingerprint(draws[0]) == fingerprint(draws[1]) != fingerprint(draws[2])
    for first, second in zip(draws[0], draws[2], strict=True):
        assert first.test.ids.tolist() == second.test.ids.tolist()
        assert len(first.test) == 2 * len(first.class_names)
        assert not set(first.test.ids) & {*first.train.ids, *second.train.ids}
    assert len(draws[0][1].train) == 5


def test_the_demo_tests_on_other_handwriting():
    train, test = (
        {sample.tobytes() for digit in digits.handwriting(split) for sample in digit}
        for split in ("train", "test")
    )
    assert len(test) > 400 and not train & test
    assert len(set(digits.make(0).class_names)) == 100


def test_an_epoch_holds_each_example_once_and_seeds_share_no_order():
    epochs = [
        tuple(np.concatenate([Order(24, 8, seed)[3 * epoch + i] for i in range(3)]))
        for seed in (0, 1)
        for epoch in range(3)
    ]
    assert len(set(epochs)) == 6 and all(sorted(epoch) == list(range(24)) for epoch in epochs)


@pytest.mark.slow
def test_batches_depend_on_no_worker_host_or_restart(photos):
    examples, view = open_dataset(Data(path=str(photos))).train, View(size=24, augment="crop_flip")

    def read(workers, first, share=slice(None)):
        batches = Loader(view, workers).training_batches(
            examples, Order(64, 8, 0), range(first, 11), share
        )
        pixels = [pictures.pixels for pictures, _ in batches]
        assert all(batch.flags.owndata for batch in pixels)  # Shared memory would leak if kept.
        return np.stack(pixels)

    np.testing.assert_array_equal(read(2, 4, slice(4, 8)), read(0, 0)[4:, 4:])


def test_rows_beyond_the_allowance_go_to_disk():
    cache, array = RowCache(memory_bytes=500), np.arange(100, dtype=np.float32).reshape(20, 5)
    stored = [cache.store(np.split(array, 4), 20) for _ in range(2)]
    assert [rows.memory_bytes for rows in stored] == [400, 0]
    np.testing.assert_array_equal(stored[1][np.array([19, 0, 7])], array[[19, 0, 7]])
