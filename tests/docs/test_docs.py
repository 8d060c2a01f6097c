"""The manual agrees with the code. `make docs` checks the links between its pages."""

import re
import shlex
import tomllib

import pytest

from fscil_jax.cli import fscil
from fscil_jax.config import read_config
from fscil_jax.config.idle import refuse_idle_flags
from fscil_jax.config.settings import Settings
from fscil_jax.core.resources import published_figures
from tests.support import ROOT
from tools import commands, fields, tables

MEASURED = sorted(file for file in ROOT.glob("results/*.csv") if file.stem != "published")


def test_the_field_reference_has_defaults_and_descriptions():
    reference = fields.field_tables()
    assert re.search(r"^\| `comp.power` \| `0.8` \| The exponent", reference, re.MULTILINE)
    assert "| `data.workers`° |" in reference


def test_every_page_is_in_the_sites_navigation():
    sections = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed = [page for section in sections for pages in section.values() for page in pages]
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_the_tables_are_up_to_date():
    for page in tables.pages():
        text = page.read_text()
        assert text == tables.refreshed(text), f"Run python -m tools.tables for {page.name}."


def test_a_stale_table_is_rewritten_with_means_over_seeds(monkeypatch):
    row = {"group": "g", "label": "ours", "hardware": "CPU", "published": "", "harmonic": ""}
    rows = [row | {"first": "70", "last": "50.5"}, row | {"first": "73", "last": "51.5"}]
    monkeypatch.setattr(tables, "accuracies", lambda group: rows)
    text = tables.refreshed("Before.\n<!-- table: g -->\n| ours | 1 | 2 |\n<!-- end -->\nAfter.")
    before, _, _, _, _, cells, _, _, after = text.splitlines()
    assert (before, cells.replace(" ", ""), after) == ("Before.", "|ours|71.50|51.00||", "After.")


@pytest.mark.parametrize("file", [file.stem for file in MEASURED])
def test_each_measured_row_says_where_it_came_from(file):
    for row in tables.read(f"results/{file}.csv"):
        if row.get("group") == "never_run":
            assert not (row["last"] or row["hardware"] or row["commit"])
            continue
        assert row["command"] and row["hardware"] and re.fullmatch("[0-9a-f]{7}", row["commit"])
        assert file in ("steps", "cpu_steps", "benchmarks") or row["seed"].isdigit()


def test_accuracies_are_consistent_and_only_full_runs_stand_beside_published_ones():
    rows, published = tables.read("results/accuracy.csv"), published_figures()
    names = {row["name"] for row in rows}
    assert len(names) == len(rows)
    assert {row["run"] for row in tables.read("results/studies.csv")} <= names
    for row in rows:
        if sessions := row["by_session"].split():
            assert (sessions[0], sessions[-1]) == (row["first"], row["last"])
        if row["published"]:
            assert row["group"] in ("full", "weights", "foundation", "never_run")
            assert set(row["published"].split(";")) <= published.keys()


def test_each_accuracys_command_names_a_config_and_fields_that_exist():
    for row in tables.read("results/accuracy.csv"):
        program, command, *flags = shlex.split(row["command"])
        assert (program, command) == ("fscil", "run" if row["draws"] == "1" else "sweep")
        given = dict(flag.removeprefix("--").split("=", 1) for flag in flags)
        assert given.pop("draws", "1") == row["draws"]
        spec = given.pop("config")
        overrides = {name.removeprefix("config."): value for name, value in given.items()}
        refuse_idle_flags(settings := Settings.of(read_config(spec, overrides)))
        assert settings.seed == int(row["seed"])


def test_the_command_reference_has_each_commands_flags():
    sections = commands.command_reference().split("## ")[1:]
    (table,) = (section for section in sections if section.startswith("table"))
    assert (
        len(sections) == len(fscil.commands) and "`fscil table [OPTIONS] RUN_OR_SWEEP...`" in table
    )
    assert re.search(r"`--baseline ROW` *\| Add paired", table) and "--plugin" in table


@pytest.mark.parametrize(
    "page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "results/README.md"]
)
def test_links_from_outside_the_site_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", (ROOT / page).read_text())
    assert links
    for path, anchor in links:
        target = (ROOT / page).parent / path
        assert target.exists(), path
        if anchor:
            text = re.sub('[,"]', "", target.read_text().lower())
            assert f"# {anchor.replace('-', ' ')}\n" in text, anchor


def test_the_readmes_map_has_the_tiers_that_are_enforced_and_names_real_files():
    text = (ROOT / "README.md").read_text().partition("## The code")[2]
    lines = re.search(r"```text\n(.*?)```", text, re.DOTALL)[1].splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    tiers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    shown = [set(re.findall(r"(\w+)(?:/|\.py)", line)) for line in lines]
    assert shown == [set(re.findall(r"\w+", tier)) - {"__main__"} for tier in tiers]
    files = re.findall(r"`([\w/]+\.py)`", text)
    assert "training/step.py" in files
    assert [file for file in files if not (ROOT / "fscil_jax" / file).exists()] == []


def test_the_sites_images_and_downloads_exist():
    """Zensical checks only the links to pages."""
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    files = re.findall(r"\]\(([^)#:]+\.(?!md\))\w+)\)", text)
    assert "new-class.ipynb" in files
    assert [file for file in files if not (ROOT / "docs" / file).exists()] == []


@pytest.mark.long
def test_the_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs/new-class.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (right,) = re.findall(r"(\d+) of 20 unseen", "".join(out.get("text", "") for out in outputs))
    assert int(right) >= 15 and "image/png" in outputs[-1]["data"]
