import pytest

from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.data import class_order
from fscil_jax.data.dataset import Dataset, Examples, Listed
from fscil_jax.data.plan import make_plan
from tests.support import TINY, write_classes


def ordered(names, order):
    examples = Examples.of(Listed([]), range(len(names)), names)
    dataset = class_order.arrange(Dataset(tuple(names), examples, examples), order)
    for part in (dataset.train, dataset.test):
        assert [dataset.class_names[label] for label in part.labels] == list(names)
    return list(dataset.class_names)


def test_seed_1993_is_the_order_in_the_fields_logs():
    first = ordered([f"c{label}" for label in range(100)], "seed1993")[:10]
    assert first == [f"c{label}" for label in (68, 56, 78, 8, 23, 84, 90, 65, 74, 76)]


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("name", "a10 a9 b"),
        ("numeric", "a9 a10 b"),
        ("a9, b", "a9 b a10"),
        ("['a10', 'a9']", "a10 a9 b"),
        ((2, 1, 0), "a9 a10 b"),
    ],
)
def test_orders(order, expected):
    assert ordered(["b", "a10", "a9"], order) == expected.split()


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("numerical", "Write name, numeric"),
        ("wren,finh", "Did you mean 'finch'"),
        ("0,wren", "twice"),
    ],
)
def test_bad_orders(order, message):
    with pytest.raises(UserError, match=message):
        ordered(["wren", "finch"], order)


def test_numbered_folders_are_remarked_on_and_can_be_ordered(tmp_path, capsys):
    for folder in list(write_classes(tmp_path, 12, [("", 5)]).iterdir()):
        folder.rename(folder.with_name(folder.name.split()[1]))

    def base_classes(**fields):
        fields = {f"protocol.{name}": value for name, value in fields.items()}
        settings = Settings.of(read_config(TINY, {"data.path": tmp_path} | fields))
        return make_plan(settings.data, settings.protocol, 0).tasks[0].class_names

    assert base_classes() == ("0", "1", "10", "11")
    assert "protocol.class_order=numeric" in capsys.readouterr().err
    assert base_classes(class_order="numeric") == ("0", "1", "2", "3")
    assert base_classes(class_order=[11, 2]) == ("11", "2", "0", "1")
    with pytest.raises(UserError, match="both set"):
        base_classes(class_order="name", class_seed=1)
