import sys

import numpy as np
import pytest

from fscil_jax import UserError
from fscil_jax.cli import main
from fscil_jax.config import read_config
from fscil_jax.config.settings import Common, Settings
from fscil_jax.data.sources.opening import Data, open_dataset
from fscil_jax.experiment import sharing
from fscil_jax.methods.prototype import CosineTraining
from fscil_jax.plugins import (
    Augmentation,
    Backbone,
    BaseField,
    DataSource,
    Head,
    HeadField,
    Method,
    Sample,
    SessionField,
    register,
)


class NoScores(Head):
    @property
    def headline(self): ...

    def enrol(self, params, session): ...


class NoHead(Method): ...


class ShortBegin(CosineTraining):
    def begin(self, params): ...


class Singular(Method):
    default_head = "prototype"

    def stage(self, session): ...


class LongInitial(CosineTraining):
    def initial(self, params, session): ...


class NoDefault(CosineTraining):
    margin: float


class NoLayers(Backbone): ...


class NoRng(Augmentation):
    def __call__(self, image): ...


class NoSamples(DataSource): ...


@pytest.mark.parametrize(
    ("name", "part", "reason"),
    [
        ("mine", NoScores, "does not define scores"),
        ("mine", NoHead, "must name its head"),
        ("mine", ShortBegin, r"begin must take \(self, params, session\)"),
        ("mine", Singular, "only BaseOnly calls"),
        ("mine", LongInitial, r"initial must take \(self, session\)"),
        ("mine", NoDefault, "margin of NoDefault needs a default"),
        ("mine", NoLayers, "does not define build_layers"),
        ("mine", NoRng, r"must take \(self, image, rng\)"),
        ("mine", NoSamples, "does not define samples"),
        ("mine", CosineTraining(), "is not a class"),
        ("mine", dict, "is no Method"),
        *((name, CosineTraining, "a field of every config") for name in Common.model_fields),
        ("a.b", CosineTraining, "without spaces, dots"),
    ],
)
def test_a_part_that_breaks_the_contract_is_refused_with_the_reason(registry, name, part, reason):
    with pytest.raises(UserError, match=reason):
        register(name, part)
    assert name not in registry.sections()


def test_an_installed_package_registers_through_its_entry_point(
    registry, tmp_path, monkeypatch, capsys
):
    (tmp_path / "their_parts.py").write_text(
        "from fscil_jax.methods.prototype import CosineTraining\n"
        "class Theirs(CosineTraining):\n    scale: float = 3\n"
    )
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[fscil_jax.plugins]\nbroken = no_such_module\ntheirs = their_parts:Theirs\n"
    )
    sys.path.append(str(tmp_path))
    monkeypatch.setattr(registry, "_discovered", False)
    assert Settings.of(read_config("demo:method=theirs")).chosen_method.scale == 3
    assert "plug-in broken (no_such_module) did not load" in capsys.readouterr().err


def test_a_plug_in_that_is_missing_or_empty_says_so(registry, finished, tmp_path, capsys):
    assert main(["compare", str(finished), f"--plugin={tmp_path / 'mine.py'}"]) == 1
    assert "A plug-in is a Python file" in capsys.readouterr().err
    (tmp_path / "mine.py").touch()
    assert main(["compare", str(finished), f"--plugin={tmp_path / 'mine.py'}"]) == 0
    assert "registers nothing" in capsys.readouterr().err
    assert main(["run", "--config=demo:method=mine"]) == 1
    assert "--plugin" in capsys.readouterr().err


def test_annotations_and_not_names_decide_what_runs_share(registry):
    class Annotated(CosineTraining):
        session_like: BaseField[int] = 0
        later: SessionField[int] = 0
        enrolling: HeadField[int] = 0
        session_unmarked: int = 0

    register("mine", Annotated)

    def ignored(changed, **common):
        donor, other = (
            Settings.of(read_config("demo:method=mine", common | more))
            for more in ({}, {changed: 1})
        )
        return sharing.compare(other, donor).unlike

    assert ignored("mine.session_like") == ("mine.session_like",)
    assert ignored("mine.session_unmarked") == ("mine.session_unmarked",)
    assert ignored("mine.later") == ignored("mine.enrolling") == ()
    assert ignored("cutout.side", **{"view.transforms": "cutout"}) == ("cutout.side",)
    assert ignored("cutout.side") == ()

    class Turned(DataSource):
        turns: int = 0

        def samples(self, path): ...

    register("turned", Turned)
    assert ignored("turned.turns", **{"data.name": "turned"}) == ("turned.turns",)
    donor, other = (
        Settings.of(read_config("demo:method=mine", {"mine.enrolling": n})) for n in (0, 1)
    )
    assert sharing.compare(donor, donor).head and not sharing.compare(other, donor).head


def opened(samples):
    class Given(DataSource):
        needs_path = False

        def samples(self, path):
            return samples

    register("given", Given)
    return open_dataset(Data(name="given"))


def test_a_source_keeps_each_image_with_its_label_and_split(registry):
    rows = [(10, "train"), (9, "test"), (9, "train"), (10, "test")]
    dataset = opened([Sample(np.full((4, 4), i, np.uint8), *row) for i, row in enumerate(rows)])
    assert dataset.class_names == ("9", "10")
    for part, expected in ((dataset.train, [(0, 1), (2, 0)]), (dataset.test, [(1, 0), (3, 1)])):
        shades = [part.source.open(row).getpixel((0, 0))[0] for row in part.rows]
        assert list(zip(shades, part.labels, strict=True)) == expected


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        ([], "gave no samples"),
        ([("a.png", "cat")], "not tuple"),
        ([Sample("a.png", 0.5)], "not float"),
        ([Sample("a.png", "cat", "train"), Sample("b.png", "cat")], "as splits"),
        (
            [Sample("a.png", "cat", split, "a") for split in ("train", "test")],
            "2 samples the id 'a'",
        ),
    ],
)
def test_a_source_that_gives_nonsense_is_told_so(registry, samples, reason):
    with pytest.raises(UserError, match=reason):
        opened(samples)
