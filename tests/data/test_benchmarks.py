import csv
import hashlib
import json
import pickle
import shutil
import tarfile
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from fscil_jax import UserError, analysis
from fscil_jax.config import read_config
from fscil_jax.data import shot_lists
from fscil_jax.data.identity import fingerprint, sample_colours
from fscil_jax.data.plan import make_plan
from fscil_jax.data.protocol import Protocol
from fscil_jax.data.sources import downloads
from fscil_jax.data.sources.opening import Data, open_dataset
from fscil_jax.storage import run_folder
from tests.data.trees import (
    MINI_SHOTS,
    MINI_TEST,
    MINI_TRAIN,
    cifar_picture,
    official_lists,
    read_lists,
    stand_in_tree,
    write_cifar,
    write_cub,
    write_episodic,
    write_mini,
    write_mini_lists,
)
from tests.support import assert_same_checkpoints, contents, picture, run, save, write_classes
from tools import zoo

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
    write_mini_lists(site / "mini_imagenet")
    sums = {
        file.relative_to(site).as_posix(): "sha256:" + hashlib.sha256(file.read_bytes()).hexdigest()
        for file in site.rglob("*.*")
    }
    manifest = {
        "archives": {"cifar100": {"url": url + "cifar.tar.gz", "checksum": sums["cifar.tar.gz"]}},
        "shot_lists": {"url": url, "checksums": sums},
    }
    shots = [f"{s},{row},,photo_{row}.png" for s in range(1, 9) for row in LISTS[s]]
    (tmp_path / "shots.csv").write_text("\n".join(["session,index,class,file", *shots]))
    monkeypatch.setattr(shot_lists, "CIFAR_SHOTS", tmp_path / "shots.csv")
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
    np.testing.assert_array_equal(plan.tasks[1].test.source.open(63), cifar_picture(63, 63))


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
    assert_selects(cifar_plan(path=tmp_path / "original"), LISTS)
    with pytest.raises(
        UserError,
        match=r"train\.csv is missing.*http://127.*Put it .* in .*cache/shot_lists/mini_imagenet",
    ):
        mini_plan(write_episodic(tmp_path / "mini", "folders"))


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


def as_folders(root, folder_of, suffix=".png"):
    """The server's CIFAR-100 as image files, whose names sort otherwise than its rows."""
    for split, labels in (("train", LABELS), ("test", range(100))):
        for row, label in enumerate(labels):
            name = f"photo_{row}{suffix}" if split == "train" else f"{999 - row}.png"
            save(cifar_picture(label, row), root / split / folder_of(label) / name, format="PNG")
    return root


@pytest.mark.parametrize(
    ("folder_of", "suffix"),
    [
        ("class {:02d}".format, ".png"),
        (lambda label: f"group {label % 7}/class {label:02d}", ".PNG"),
        (str, ".bmp"),
    ],
)
def test_any_copy_with_the_original_names_has_the_official_shots(
    server, tmp_path, folder_of, suffix
):
    server()
    copy = cifar_plan(path=as_folders(tmp_path / "copy", folder_of, suffix))
    assert copy.shots == "official"
    for task, rows in zip(
        copy.tasks[1:], cifar_plan(path=tmp_path / "original").tasks[1:], strict=True
    ):
        assert [int(name.split("_")[1][:-4]) for name in task.train.ids] == rows.train.rows.tolist()
        assert task.train.labels.tolist() == rows.train.labels.tolist()
    listed = cifar_plan(path=tmp_path / "copy", shot_lists=tmp_path / "site")
    assert listed.shots == "official" and fingerprint(listed.tasks) == fingerprint(copy.tasks)


@pytest.mark.slow
def test_a_base_session_serves_every_copy_and_ships(server, tmp_path, monkeypatch):
    copy = as_folders(tmp_path / "copy", "class {:02d}".format)

    def cifar_run(data, name, **fields):
        fields |= {"data.name": "cifar100", "train.epochs": 0, "protocol.base_classes": 60}
        fields |= {"protocol.way": 5, "protocol.shot": 5, "protocol.sessions": 1}
        return run(data, tmp_path / name, **fields)["sessions"]

    expected = cifar_run(tmp_path / "original", "first")
    zoo.ship(str(tmp_path / "first"), "tiny", "a command", "a CPU", None, tmp_path / "zoo")
    assert str(tmp_path).encode() not in b"".join(contents(tmp_path / "zoo").values())
    monkeypatch.setattr(run_folder, "ZOO", tmp_path / "zoo")
    assert cifar_run(copy, "second", init_from="zoo:tiny") == expected
    assert_same_checkpoints(tmp_path / "first", tmp_path / "second", sessions=2)
    assert len(analysis.Run("zoo:tiny", data=copy).sample()) == 60

    (copy / "test/class 07/992.png").replace(copy / "train/class 07/photo_607.png")
    save(cifar_picture(7, 607), copy / "test/class 07/992.png")
    with pytest.raises(UserError, match="could be test images here"):
        cifar_run(copy, "third", init_from="zoo:tiny")


def test_a_format_1_run_keeps_the_shots_that_it_drew(server, tmp_path):
    copy = as_folders(tmp_path / "copy", "class {:02d}".format)
    fields = {"data.name": "cifar100", "train.epochs": 0, "protocol.base_classes": 60}
    fields |= {"protocol.way": 5, "protocol.shot": 5, "protocol.sessions": 1}
    drawn = run(copy, folder := tmp_path / "run", **fields, protocol__shots="seeded")
    manifest = json.loads((folder / "run.json").read_text())
    manifest["config"]["protocol"]["shots"] = "auto"
    manifest |= {"split_hash": manifest["names_hash"], "base_hash": manifest["base_names_hash"]}
    manifest["sample_colours"] = sample_colours(cifar_plan(path=copy).tasks[0].train)
    (folder / "run.json").write_text(json.dumps(manifest | {"format": 1}))
    shutil.rmtree(folder / "checkpoints/session_01")
    assert run(copy, folder, **fields)["sessions"] == drawn["sessions"]
    assert len(analysis.Run(folder).sample()) == 65


def test_the_shipped_shots_are_those_of_the_official_lists():
    rows = list(csv.DictReader(shot_lists.CIFAR_SHOTS.read_text().splitlines()))
    for session in range(1, 9):
        text = "".join(f"{row['index']}\n" for row in rows if row["session"] == str(session))
        pinned = downloads.manifest()["shot_lists"]["checksums"]
        digest = hashlib.sha256(text.encode()).hexdigest()
        assert pinned[f"cifar100/session_{session + 1}.txt"] == f"sha256:{digest}"
    assert set(Counter(row["class"] for row in rows).values()) == {5}


MINI = Protocol(base_classes=3, sessions=1, way=2, shot=2)


def mini_plan(path, rules=MINI, **fields):
    return make_plan(Data(name="mini_imagenet", path=str(path), **fields), rules, 0)


def test_mini_imagenet_is_split_by_file_name_in_every_layout(server, tmp_path):
    lists = str(tmp_path / "site")
    usual = write_mini(tmp_path / "usual", MINI_TRAIN, MINI_TEST, images=False)
    expected = mini_plan(usual, shot_lists=lists)
    assert expected.tasks[1].train.ids.tolist() == MINI_SHOTS
    for layout in ("folders", "csvs", "split"):
        plan = mini_plan(write_episodic(tmp_path / layout, layout), shot_lists=lists)
        assert plan.shots == "official" and fingerprint(plan.tasks) == fingerprint(expected.tasks)
        test = plan.tasks[1].test
        assert [Path(test.source.items[row]).name for row in test.rows] == MINI_TEST[-4:]
    seeded = mini_plan(tmp_path / "csvs", MINI.model_copy(update={"shots": "seeded"}))
    assert fingerprint(seeded.tasks[:1]) == fingerprint(expected.tasks[:1])


def test_a_mini_imagenet_with_other_names_is_refused(server, tmp_path):
    copy = write_episodic(tmp_path / "mini", "folders")
    for file in list(copy.rglob("*.jpg")):
        file.rename(file.with_name(f"{file.parent.name}_{file.stem[-2:]}.JPEG"))
    with pytest.raises(UserError, match=r"has other file names.*named like n0000000\d_00\.JPEG"):
        mini_plan(copy)
    assert mini_plan(copy, official_split=False).shots == "seeded"
    assert mini_plan(copy, as_released=True).shots == "seeded"


@pytest.mark.parametrize(("sides", "copy"), [((84,), "84 px"), ((90, 120, 100), "full size")])
def test_the_plan_says_which_copy_of_mini_imagenet_it_has(tmp_path, sides, copy):
    root = write_mini(tmp_path, MINI_TRAIN, MINI_TEST, images=False)
    for at, name in enumerate(MINI_TRAIN):
        save(picture(0, at, sides[at % len(sides)]), root / "images" / name)
    assert mini_plan(root, MINI.model_copy(update={"shots": "seeded"})).copy == copy


def test_a_copy_of_cifar_under_other_names_or_without_a_split_is_refused(tmp_path):
    data = write_classes(tmp_path, 100, [("train", 5), ("test", 1)])
    with pytest.raises(UserError, match=r"named like train/class.*protocol\.shots=seeded"):
        cifar_plan(path=data)
    assert cifar_plan(path=data, as_released=True).shots == "seeded"
    with pytest.raises(UserError, match=r"no test images.*data\.official_split=False"):
        cifar_plan(path=data / "train")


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
