import json
import shlex
from functools import partial

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from fscil_jax import UserError
from fscil_jax.config import read_config
from fscil_jax.config.settings import Settings
from fscil_jax.experiment.sweeps import engines, searching
from fscil_jax.experiment.sweeps.searching import search
from tests.support import TINY


def test_a_range_is_of_its_fields_type(photos):
    ranges = ["comp.reuse_weight=0..1", "train.epochs=1..100:log", "head=comp,teen"]
    space, _ = searching.read_space(TINY, ranges, {"data.path": photos})
    assert space == {
        "comp.reuse_weight": FloatDistribution(0, 1),
        "train.epochs": IntDistribution(1, 100, log=True),
        "head": CategoricalDistribution(["comp", "teen"]),
    }


def test_the_command_has_only_what_the_winner_reads(photos):
    chosen = {"data.path": photos, "init_from": "validated", "method": "prototype", "comp.power": 1}
    assert shlex.split(searching._test_command(TINY, chosen, 3, "a b")) == [
        *("fscil", "sweep", "--seeds=3", f"--config={TINY}:method=prototype"),
        *(f"--config.data.path={photos}", "--workdir=a b"),
    ]


@pytest.mark.parametrize(
    ("ranges", "options", "message"),
    [
        ([], {}, "Name a field"),
        (["comp.power"], {}, "FIELD=0.1..0.9"),
        (["comp.power=0...1"], {}, "FIELD=0.1..0.9"),
        (["comp.powr=0.1..1"], {}, "Did you mean 'comp.power'"),
        (["comp.power=-1..1"], {}, "cannot be '-1'"),
        (["comp.power=1..0.5"], {}, "must rise"),
        (["comp.reuse_weight=0..1:log"], {}, "above 0"),
        (["comp.power=0.1..1", "comp.power=1,2"], {}, "two ranges"),
        (["train.milestones=0.1..0.5"], {"train.schedule": "milestones"}, "not a number"),
        (["fsc.a=0..1"], {}, "no effect"),
        (["protocol.validation=True,False"], {}, "changes the problem"),
        (["comp.power=0.1..1"], {"protocol.validation": False}, "always runs the validation"),
    ],
)
def test_a_bad_search_is_refused_before_any_run(photos, tmp_path, ranges, options, message):
    with pytest.raises(UserError, match=message):
        search(TINY, ranges, tmp_path, fields={"data.path": photos} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_search_resumes_shares_and_names_its_winner(photos, tmp_path, monkeypatch, fscil):
    config, ranges, root = f"{TINY}:head=teen", ["teen.session_shift=0..1"], tmp_path / "search"
    again = partial(search, config, ranges, root, draws=2, fields={"data.path": photos})
    run_in, started = engines.run_in, []

    def stop_the_fourth(folder, *arguments):
        started.append(folder.path.name)
        if len(started) == 4:
            raise KeyboardInterrupt
        return run_in(folder, *arguments)

    monkeypatch.setattr(engines, "run_in", stop_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        again(trials=2)
    found = again(trials=3)
    assert len(started) == 7 and len(set(started)) == 6 == len(list(root.iterdir()))

    configs = [json.loads(file.read_text())["config"] for file in root.glob("*/run.json")]
    assert all(config["protocol"]["validation"] for config in configs)
    assert sum(config["init_from"] is None for config in configs) == 1
    for trial in found.trials:
        files = root.glob(f"*={trial.values['teen.session_shift']},*/results.json")
        last = [json.loads(file.read_text())["summary"]["last_accuracy"] for file in files]
        assert trial.mean == pytest.approx(np.mean(last))
        assert trial.interval == pytest.approx(12.706 * np.ptp(last) / 2, rel=1e-3)
        assert trial.mean <= found.winner.mean

    flags = [f"--config.data.path={photos}", f"--workdir={root}", "--draws=2", "--trials=3"]
    out = fscil("search", f"--config={config}", *ranges, *flags).out
    assert len(started) == 7 and f"Winner: {found.winner}" in out
    fscil(*shlex.split(out.splitlines()[-1])[1:])
    tested = Settings.of(read_config(tmp_path / "search-test" / "run.json"))
    assert not tested.protocol.validation
    assert tested.chosen_head.session_shift == found.winner.values["teen.session_shift"]
