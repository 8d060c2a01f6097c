"""What a plug-in's old code stored is never mixed with its new code."""

import json

import pytest

import fscil_jax
from fscil_jax import UserError, analysis
from tests.support import run

HEAD = """
from fscil_jax.heads.prototype import PrototypeHead
from fscil_jax.plugins import register

class Mine(PrototypeHead):
    pass

register("mine", Mine)
"""


def test_an_edited_head_is_refused_until_the_user_vouches(photos, finished, tmp_path, registry):
    (file := tmp_path / "mine.py").write_text(HEAD)
    registry.load(str(file))
    folder = tmp_path / "run"
    run(photos, folder, "head=mine", init_from=str(finished), protocol__sessions=0)
    file.write_text(HEAD.replace("pass", "explained = None"))
    registry.load(str(file))
    for opening in (fscil_jax.load, analysis.confusion):
        with pytest.raises(
            UserError, match=r'head mine has changed.*plugins in its run\.json to ""'
        ):
            opening(folder)
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | {"plugins": {"head mine": ""}}))
    assert len(fscil_jax.load(folder).class_names) == 4
