"""The example of docs/papers.md, from its plug-in to its PDF."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fscil_jax.cli import fscil
from fscil_jax.config.idle import refuse_idle_flags
from fscil_jax.experiment.sweeps import grids, searching
from tests.support import ROOT

PAGE = (ROOT / "docs/papers.md").read_text()
EXAMPLE = PAGE.partition("## More devices")[0]


def blocks(language, text):
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "spaced.py").write_text(blocks("python", EXAMPLE))
    (tmp_path / "paper.tex").write_text(blocks("latex", EXAMPLE))
    return tmp_path


def test_its_commands_flags_and_fields_exist(folder, registry):
    record = 'fscil() { printf "%q " "$@" >> commands; echo >> commands; }; pdflatex() { :; }\n'
    subprocess.run(["bash", "-ec", record + blocks("sh", PAGE)], cwd=folder, check=True)
    registry.load(str(folder / "spaced.py"))
    lines = list(map(shlex.split, (folder / "commands").read_text().splitlines()))
    assert {name for name, *_ in lines} == {"search", "sweep", "table", "plot"}
    for name, *arguments in lines:
        given = fscil.commands[name].make_context(name, arguments).params
        if name == "search":
            searching.read_space(given["config"], given["ranges"], given["overrides"])
        elif name == "sweep":
            axes = grids.parse_axes(given["axes"])
            cells = grids.make_cells(given["config"], axes, given["overrides"], seeds=1, draws=1)
            refuse_idle_flags(*(cell.settings for cell in cells))
    flags = {flag for name, *_ in lines for one in fscil.commands[name].params for flag in one.opts}
    assert set(re.findall(r"`(--[\w-]+)", PAGE)) <= flags


@pytest.mark.long
def test_its_commands_make_the_pdf(folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script, environment = blocks("sh", EXAMPLE), os.environ | {"PATH": path}
    printed = subprocess.check_output(
        ["bash", "-ec", script], cwd=folder, env=environment, stdin=subprocess.DEVNULL, text=True
    )
    assert "Winner: " in printed and "Output written on paper.pdf" in printed
    assert "Overfull" not in printed
    main, cost, ablation = ((folder / f"{n}.tex").read_text() for n in ("main", "cost", "ablation"))
    for table in (main, cost):
        assert re.findall(r"^(\w+) & 3 &", table, re.MULTILINE) == ["Prototypes", "CLOM", "Ours"]
    assert "& - " not in cost
    # Two sweeps trained the whole method, each with the same seeds.
    ours = re.search(r"^Ours .*", main, re.MULTILINE)[0]
    whole = re.findall(r"^.*checkmark.*checkmark.*&.*", ablation, re.MULTILINE)[-1]
    by_session, ends = (re.findall(r"\d+\.\d\d", row) for row in (ours, whole))
    assert [by_session[0], by_session[8]] == ends[:2]
