"""The manual agrees with the code. `make docs` checks the links between its pages."""

import re

import pytest

from fscil_jax.cli import arguments
from tests.support import ROOT
from tools import fields


def test_the_field_reference_is_up_to_date():
    assert (ROOT / "docs/fields.md").read_text() == fields.page(), "Run make docs."


def test_every_command_and_flag_is_listed():
    listed = (ROOT / "docs/api.md").read_text()
    (commands,) = arguments._parser()._subparsers._group_actions
    for name, command in commands.choices.items():
        flags = {flag for action in command._actions for flag in action.option_strings}
        assert [x for x in (f"fscil {name} ", *flags - {"-h", "--help"}) if x not in listed] == []


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_site_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", (ROOT / page).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (ROOT / path).read_text().lower(), anchor


@pytest.mark.slow
def test_the_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs/new-class.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (right,) = re.findall(r"(\d+) of 20 unseen", "".join(out.get("text", "") for out in outputs))
    assert int(right) >= 15 and "image/png" in outputs[-1]["data"]
