import hashlib
import pickle
import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import fscil_jax
from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.data.plan import make_plan
from fscil_jax.data.protocol import Protocol, fingerprint
from fscil_jax.data.sources import downloads
from fscil_jax.data.sources.opening import Data, open_dataset
from tests.data.trees import official_lists, read_lists, write_cifar, write_cub, write_mini
from tests.support import picture, write_classes

CIFAR = Protocol(base_classes=60, sessions=8, way=5, shot=5)
LABELS = np.arange(700) % 100
LISTS = [np.flatnonzero(LABELS < 60)] + [
    [100 * k + c for c in range(first, first + 5) for k in (6, 1, 2, 4, 5)]
    for first in range(60, 100, 5)
]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A small CIFAR-100 and its lists on loopback, with a manifest that points there."""
    site = tmp_path / "site"
    (site / "cifar100").mkdir(parents=True)
    with tarfile.open(site / "cifar.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(write_cifar(tmp_path / "original", LABELS, np.arange(100)), "cifar-100-python")
    for number, rows in enumerate(LISTS, 1):
        (site / f"cifar100/session_{number}.txt").write_text("".join(f"{row}\n" for row in rows))
    httpd = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{httpd.server_port}/"
    sums = {
        file.relative_to(site).as_posix(): "sha256:" + hashlib.sha256(file.read_bytes()).hexdigest()
        for file in site.rglob("*.*")
    }
    manifest = {
        "archives": {"cifar100": {"url": url + "cifar.tar.gz", "checksum": sums["cifar.tar.gz"]}},
        "shot_lists": {"url": url, "checksums": sums},
    }
    monkeypatch.setattr(downloads, "manifest", lambda: manifest)
    monkeypatch.setenv("FSCIL_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("FSCIL_CACHE", str(tmp_path / "cache"))

    def stop():
        httpd.shutdown()
        httpd.server_close()

    yield stop
    stop()


def cifar_plan(rules=CIFAR, **fields):
    return make_plan(Data(name="cifar100", **{k: str(v) for k, v in fields.items()}), rules, 0)


def assert_selects(plan, lists):
    assert plan.shots == "official"
    assert [sorted(task.train.rows) for task in plan.tasks] == [
        sorted(map(int, rows)) for rows in lists
    ]


def test_first_use_downloads_and_later_use_does_not(server):
    assert_selects(cifar_plan(), LISTS)
    server()
    assert_selects(plan := cifar_plan(), LISTS)
    np.testing.assert_array_equal(plan.tasks[1].test.source.open(63), picture(63, 0, 32))


def test_a_corrupt_download_leaves_nothing(server, tmp_path):
    (tmp_path / "site/cifar.tar.gz").write_bytes(b"half a file")
    with pytest.raises(UserError, match="does not have the checksum"):
        cifar_plan()
    assert not [file for file in (tmp_path / "data").iterdir() if file.suffix != ".lock"]


def test_with_no_network_the_message_names_the_file_its_source_and_its_place(server, tmp_path):
    server()
    with pytest.raises(
        UserError, match=r"cifar-100-python is missing.*cifar\.tar\.gz failed.*train, test and meta"
    ):
        cifar_plan()
    with pytest.raises(
        UserError,
        match=r"session_1\.txt is missing.*http://127.*Put it .* in .*cache/shot_lists/cifar100",
    ):
        cifar_plan(path=tmp_path / "original")


def test_lists_saved_by_a_spreadsheet_are_still_official(server, tmp_path):
    lists = shutil.copytree(tmp_path / "site/cifar100", tmp_path / "lists")
    for file in lists.iterdir():
        file.write_bytes(
            (
                "\ufeffindex,\r\n\r\n"
                + "".join(f'"{row}",\r\n' for row in file.read_text().split())
            ).encode()
        )
    assert_selects(cifar_plan(shot_lists=lists), LISTS)


def test_other_lists_are_recorded_as_such_and_wrong_ones_refused(server, tmp_path, capsys):
    file = shutil.copytree(tmp_path / "site/cifar100", tmp_path / "lists") / "session_2.txt"
    original = file.read_text()
    file.write_text(original.replace("660\n", "360\n"))
    plan = cifar_plan(shot_lists=file.parent)
    assert plan.shots == "listed" and "differs from the official list" in capsys.readouterr().err
    assert fingerprint(plan.tasks) != fingerprint(cifar_plan().tasks)
    for row, message in (
        ("699", "line 1, which belongs to another session"),
        ("9999", "not among the training images"),
    ):
        file.write_text(original.replace("660\n", f"{row}\n"))
        with pytest.raises(UserError, match=message):
            cifar_plan(shot_lists=file.parent)


@pytest.mark.parametrize("change", [{"seed": 3}, {"shot": 1}, {"way": 10, "sessions": 4}])
def test_another_protocol_says_loudly_that_its_shots_are_seeded(server, capsys, change):
    assert cifar_plan(CIFAR.model_copy(update=change)).shots == "seeded"
    assert "THE SHOTS ARE SEEDED" in capsys.readouterr().err


def test_class_folders_cannot_be_matched_to_cifar_s_lists(tmp_path, capsys):
    data = write_classes(tmp_path, 100, [("train", 5), ("test", 1)])
    assert cifar_plan(path=data).shots == "seeded"
    assert "order this copy has lost" in capsys.readouterr().err


@pytest.mark.parametrize(("protocol", "key"), [(2, str.encode), (4, str), (5, str)])
def test_cifar_saved_again_by_a_newer_python(tmp_path, protocol, key):
    dataset = open_dataset(
        Data(path=str(write_cifar(tmp_path / "cifar", [3, 1], [2], protocol, key)))
    )
    assert dataset.class_names[3] == "class 03" and dataset.train.labels.tolist() == [3, 1]


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    root = write_cifar(tmp_path / "cifar", [0], [0])
    (root / "train").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(UserError, match=r"it would run _?io\.open"):
        open_dataset(Data(path=str(root)))
    assert not (tmp_path / "ran").exists()


def test_cub_and_mini_layouts(tmp_path):
    cub = write_cub(tmp_path / "CUB_200_2011", ["002.B/b.jpg", "001.A/a.jpg"], ["001.A/c.jpg"])
    (cub / "images.txt").write_bytes((cub / "images.txt").read_bytes().replace(b"\n", b"\r\n\r\n"))
    write_mini(tmp_path / "miniimagenet", ["n00000002b.jpg", "n00000001a.jpg"], ["n00000001c.jpg"])
    for name, classes in (
        ("cub200", ("001.A", "002.B")),
        ("mini_imagenet", ("n00000001", "n00000002")),
    ):
        dataset = open_dataset(Data(name=name, path=str(tmp_path)))
        assert (
            dataset.class_names,
            dataset.train.labels.tolist(),
            dataset.test.labels.tolist(),
        ) == (classes, [1, 0], [0])
        assert dataset.train.source.open(0).mode == "RGB"


def stand_in_tree(name, root, *, reduced):
    """The data under its real names. Reduced, it has one image a base class and real files."""
    lists = read_lists(official_lists() / name)
    if name == "cifar100":
        labels = 60 + np.arange(50_000) % 40
        labels[list(map(int, lists[0]))] = np.arange(30_000) % 60
        labels[[int(row) for rows in lists[1:] for row in rows]] = np.repeat(np.arange(60, 100), 5)
        return write_cifar(root, labels, np.arange(100))
    base, shots = (
        ["/".join(line.split("/")[-2:]) for line in lines]
        for lines in (lists[0], np.concatenate(lists[1:]).tolist())
    )
    base = list({path.split("/")[0]: path for path in base}.values()) if reduced else base
    classes = sorted({path.split("/")[0] for path in base + shots})
    novel = sorted({path.split("/")[0] for path in shots})
    train, test = (
        base + shots + [f"{c}/{c}_decoy.jpg" for c in novel],
        [f"{c}/{c}_test.jpg" for c in classes],
    )
    if name == "cub200":
        return write_cub(root, train, test, images=reduced)
    return write_mini(
        root, *([path.split("/")[1] for path in part] for part in (train, test)), images=reduced
    )


@pytest.mark.parametrize(
    ("config", "sizes"),
    [("cifar", [30_000] + [25] * 8), ("mini", [30_000] + [25] * 8), ("cub", [3_000] + [50] * 10)],
)
def test_the_real_lists_select_exactly_the_official_images(tmp_path, config, sizes):
    fields = read_config(config)
    name = fields.data.name
    data = Data(
        name=name,
        path=str(stand_in_tree(name, tmp_path / "data", reduced=False)),
        shot_lists=str(official_lists()),
    )
    plan, lists = (
        make_plan(data, Protocol(**fields.protocol), 0),
        read_lists(official_lists() / name),
    )
    assert plan.shots == "official" and [len(task.train) for task in plan.tasks] == sizes
    if name == "cifar100":
        return assert_selects(plan, lists)
    for task, lines in zip(plan.tasks, lists, strict=True):
        files = [task.train.source.items[row] for row in task.train.rows]
        assert {file.split("/")[-1] for file in files} == {line.split("/")[-1] for line in lines}


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize(
    "spec",
    [
        "mini",
        "mini:backbone=resnet18",
        "cifar",
        "cifar:backbone=resnet18",
        "cifar:backbone=resnet20",
        "cub",
        "cub:backbone=swin_tiny",
    ],
)
def test_each_recipe_trains_and_finishes_at_its_real_size(tmp_path, spec):
    name = read_config(spec).data.name
    fields = {
        "data.path": str(stand_in_tree(name, tmp_path / "data", reduced=True)),
        "data.train_per_class": 1,
        "protocol.shots": "seeded",
        "train.epochs": 1,
        "train.batch_size": 20,
        "train.warmup_steps": 100,
        "comp.session_steps": 3,
    }
    sessions = fscil_jax.run(read_config(spec, fields), tmp_path / "run")["sessions"]
    assert (len(sessions), sessions[-1]["test_images"]) == (
        (11, 200) if name == "cub200" else (9, 100)
    )


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize(
    ("spec", "classes"),
    [("cub_many", [34, 68, 101, 134, 167, 200]), ("imagenet_subset", list(range(50, 101, 5)))],
)
def test_the_many_shot_recipes_finish_at_their_real_size(tmp_path, spec, classes):
    if spec == "cub_many":
        names = ([f"{c:03d}.bird/{i}.jpg" for c in range(1, 201)] for i in ("train", "test"))
        data = write_cub(tmp_path / "data", *names)
    else:
        data = write_classes(tmp_path / "data", 100, (("train", 1), ("val", 1)))
    fields = {"data.path": str(data), "fsc.base_epochs": 1, "fsc.session_epochs": 1}
    fields["train.epochs"] = min(1, read_config(spec).train.epochs)
    fields["train.batch_size"] = 20
    sessions = fscil_jax.run(read_config(spec, fields), tmp_path / "run")["sessions"]
    assert [session["classes"] for session in sessions] == classes
