import csv
import html
import json
import os
import re
import shutil
import subprocess
from itertools import product
from unittest import mock

import pytest

from fscil_jax import UserError, analysis
from fscil_jax.analysis import exporting
from fscil_jax.cli import main
from tests.analysis.support import write_run
from tests.support import run, write_classes

NAMES = ["<script>alert(1)<\\script>", "=1+1", "$x^$ & 100%_{}", "日本語"]
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """A run, its page and its exports, with names that could be taken for code."""
    root = tmp_path_factory.mktemp("report")
    data = write_classes(root / "data")
    for split in ("train", "test"):
        for label, name in enumerate(NAMES):
            (data / split / f"class {label}").rename(data / split / name)
    run(data, folder := root / "<b>run", train__epochs=2)
    export = exporting.export

    def two_figures(finding, figure, stem):  # The page draws them all, and print is slow.
        export(finding, figure if stem.name in ("accuracy", "primitive_grid") else None, stem)

    with mock.patch.object(exporting, "export", two_figures):
        assert main(["report", str(folder), "--studies", f"--export={root / 'files'}"]) == 0
    return folder


def sections(page):
    return re.findall(r'<section id="(\w+)"', page.read_text("utf-8"))


def test_the_page_is_whole_and_keeps_names_as_text(reported, tmp_path):
    page, exports = (reported / "report.html").read_text("utf-8"), reported.parent / "files"
    assert sections(reported / "report.html") == [
        *("runs", "accuracy", "base_and_novel", "forgetting_1", "confusion", "mistakes"),
        *("space_view", "activation_maps", "reused_classes", "primitive_grid", "top_patches"),
        *("replaced_primitives", "set_scores", "important_patches_1"),
    ]
    assert not re.search("<script|<b>run|Left out", page)
    assert all(html.escape(name) in page for name in NAMES)
    assert {link[:5] for link in re.findall(r'(?:href|src)="([^#].*?)"', page, re.DOTALL)} == {
        "data:"
    }

    with (exports / "confusion.csv").open(encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert "'=1+1" in header
    assert "=1+1" not in header + [row[0] for row in rows]
    assert sum(int(count) for row in rows for count in row[1:]) == 24
    latex = (exports / "confusion.tex").read_text("utf-8")
    assert r"\textless{}script\textgreater{}alert(1)\textless{}\textbackslash{}script" in latex
    assert r"\$x\textasciicircum{}\$ \& 100\%\_\{\}" in latex
    assert (exports / "primitive_grid.pdf").read_bytes().startswith(b"%PDF")
    assert (exports / "accuracy.png").read_bytes().startswith(b"\x89PNG")

    if not BROWSER:
        pytest.skip("the rest needs chromium")
    for width, seen in in_a_browser(page, (375, 1280), tmp_path).items():
        assert seen["scrollWidth"] <= width
        assert seen["scripts"] == 0
        assert len(seen["figures"]) == 11
        assert all(0.35 * width < figure <= width for figure in seen["figures"])
        assert all(name in seen["text"] for name in NAMES)


def in_a_browser(page, widths, folder):
    """What Chromium makes of the page in frames of these widths."""
    frames = "".join(f'<iframe width={w} srcdoc="{html.escape(page)}"></iframe>' for w in widths)
    measure = """onload = () => document.body.textContent = JSON.stringify(
        [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
            scrollWidth: page.documentElement.scrollWidth,
            scripts: page.scripts.length,
            figures: [...page.querySelectorAll("svg")].map(f => f.getBoundingClientRect().width),
            text: page.body.textContent,
        })))"""
    file = folder / "frames.html"
    file.write_text(f"<meta charset=utf-8><script>{measure}</script>{frames}", "utf-8")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{part}" for part in quiet)]
    flags += [f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.run(
        [BROWSER, *flags, "--dump-dom", file.as_uri()], capture_output=True, check=True, timeout=200
    ).stdout.decode()
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    return dict(zip(widths, seen, strict=True))


def test_without_the_data_it_says_what_is_left_out(finished, tmp_path, capsys):
    gone = analysis.Run(finished, data=tmp_path / "gone")
    analysis.report(gone, finished, out=(page := tmp_path / "new" / "page.html"))
    assert sections(page) == [
        *("runs", "accuracy", "base_and_novel", "forgetting_1", "forgetting_2", "activation_maps"),
        "reused_classes",
    ]
    for said in (page.read_text("utf-8"), capsys.readouterr().err):
        assert re.search(
            "onfusion, mistakes, space view, primitive grid, important patches.*not at", said
        )


def test_a_sweep_has_its_mean_curves_and_one_run_of_each_row(fscil, finished, tmp_path):
    for method, seed in product(("comp", "clom"), range(2)):
        write_run(finished, tmp_path / f"{method}{seed}", method, seed, 0, 50.0 + 10 * seed)
    assert fscil("report", tmp_path).out == f"{tmp_path / 'report.html'}\n"
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<h1>clom0, comp0</h1>" in page
    assert page.partition('id="mean_accuracy"')[2].partition("</section>")[0].count("55.00") == 2


def test_an_unfinished_run_is_reported_as_such_to_a_bucket(finished, tmp_path, bucket):
    folder = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(
        json.dumps(results | {"sessions": results["sessions"][:1]})
    )
    assert analysis.report(folder, out=bucket / "pages") == "gs://bucket/pages/report.html"
    page = (bucket / "pages" / "report.html").read_text()
    assert "0 of 2" in page
    assert "has no checkpoint" in page

    analysis.report(folder, out=bucket / "pages")  # An earlier report is replaced.
    (mine := tmp_path / "index.html").write_text("<title>Mine</title>")
    with pytest.raises(UserError, match="is no earlier report"):
        analysis.report(folder, out=mine)
    assert mine.read_text() == "<title>Mine</title>"

    with pytest.raises(UserError, match="neither a run folder nor"):
        analysis.report(tmp_path / "nothing")
