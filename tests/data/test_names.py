"""The words for a class, and the files that give them."""

import pytest

from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data.names import Naming


def names_of(**fields):
    flags = {f"names.{field}": str(value) for field, value in fields.items()}
    return Settings.of(read_config("demo", flags)).names


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("maple_tree", "maple tree"),
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("n02099601-golden_retriever", "golden retriever"),
        ("Fruit/Apple/Pink-Lady", "Fruit Apple Pink Lady"),
        ("2021/wolf", "wolf"),
        ("10_dollar_bill", "10 dollar bill"),
        ("Boeing 737", "Boeing 737"),
        ("ox", "ox"),
        ("狼", "狼"),
        *((name, None) for name in ("n02099601", "7", "class 3", "ID_0042", "a3f9c2", "SKU-12")),
        ("Greek/character01", None),
    ],
)
def test_a_folders_name_in_words(name, words):
    assert Naming().in_words(name) == words


@pytest.mark.parametrize(
    ("suffix", "contents"),
    [
        ("csv", 'n01,"tench, a fish"\n007,Café\n'.encode()),
        ("csv", "Birds\r\n\r\nName;Class\r\nCafé;7\r\ntench, a fish;n01\r\n".encode("cp1252")),
        ("csv", ',label,name,size\n0,n01,"tench, a fish",2\n1,007,Café,3\n2,n03,,\n'.encode()),
        ("txt", "n01\ttench, a fish\n007\tCafé\n".encode("utf-16")),
        ("json", '{"n01": "tench, a fish", "007": ["Café"]}'.encode("utf-8-sig")),
    ],
)
def test_a_file_of_names_as_it_is_really_saved(tmp_path, suffix, contents):
    (file := tmp_path / f"names.{suffix}").write_bytes(contents)
    names = names_of(readable=file)
    assert [names.in_words(name) for name in ("fish/n01", "007", "n03")] == [
        "tench, a fish",
        "Café",
        None,
    ]


def test_descriptions_go_by_a_class_or_by_its_words(tmp_path):
    file = tmp_path / "about.csv"
    file.write_text("class,description\nBlack footed albatross,Dark.\nfox,Red.\nfox,Sly.\n")
    names = Naming(readable={"n02": "fox"}, descriptions=file)
    assert names.described("001.Black_footed_Albatross") == ["Dark."]
    assert (names.described("n02"), names.described("wolf")) == (["Red.", "Sly."], [])
    assert names.updated(Naming.of(None, {"Fox": "Small."})).described("n02") == ["Small."]


def test_templates_from_a_flag_or_a_file(tmp_path):
    assert names_of(templates="a {}, a {kind} of bird").sentences("tern") == [
        "a tern, a {kind} of bird"
    ]
    (file := tmp_path / "templates.txt").write_text('a {}.\r\n\r\n"art of {}"\r\n')
    assert names_of(templates=file).sentences("tern") == ["a tern.", "art of tern"]
    with pytest.raises(UserError, match=r"^Each of names\.templates needs {}"):
        names_of(templates="a photo")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "n01,tench, a fish\nn02,fox\n", "Quote any cell"),
        ("a.csv", "class,name\nn01,tench, a fish\n", "Line 2 .* more cells"),
        ("a.csv", "class,name\n,tench\n", "Line 2 .* no class"),
        ("a.csv", "tench\nfox\n", "a class and its name on each line"),
        ("a.json", '{"n01": "tench", "n01": "fox"}', "two readable names"),
        ("a.csv", "class,name\nn01,\n", "gives no class a name"),
        ("a.json", '["tench"]', "one object"),
        ("a.json", '{"n01": {"name": "tench"}}', "a text or a list of texts"),
        ("a.json", '{"n01": ', "is not JSON"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(UserError, match=message):
        names_of(readable=tmp_path / name)
