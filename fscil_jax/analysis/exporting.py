"""Findings as files."""

import io
import warnings
from typing import Any

import matplotlib
from etils import epath
from matplotlib.figure import Figure

from fscil_jax.analysis.tables import Gallery, Table
from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.storage import files

CREATOR = "fscil_jax.analysis"  # In a file's metadata.


def export(finding: Table | Gallery, figure: Figure | None, stem: epath.Path) -> None:
    """A table as CSV and LaTeX, and a figure as PDF and PNG."""
    contents: dict[str, bytes] = {}
    if isinstance(finding, Table):
        # The mark tells spreadsheets that the text is UTF-8.
        contents |= {
            "csv": finding.to_csv().encode("utf-8-sig"),
            "tex": finding.to_latex().encode(),
        }
    if figure:
        contents |= {kind: _rendered(figure, kind) for kind in ("pdf", "png")}
    for kind, content in contents.items():
        files.write_output(stem.with_name(f"{stem.name}.{kind}"), content, CREATOR.encode())


def figure_file(path: str) -> epath.Path:
    """Where `save` may write. It replaces an earlier figure, but nothing else, such as a photo."""
    file = paths.locate(path)
    if file.suffix.lower() not in (".pdf", ".svg", ".png"):
        raise UserError(f"A figure's name ends in .pdf, .svg or .png, which {path} does not.")
    if file.is_dir() or (file.exists() and CREATOR.encode() not in file.read_bytes()):
        raise UserError(f"{path} exists, and is no earlier figure. Choose another name.")
    paths.check_writable(file.parent)
    return file


def save(figure: Figure, file: epath.Path) -> None:
    files.make_folder(file.parent)
    files.write(file, _rendered(figure, file.suffix[1:].lower()))


def _rendered(figure: Figure, kind: str) -> bytes:
    figure.savefig(out := io.BytesIO(), format=kind, dpi=300, metadata={"Creator": CREATOR})
    return out.getvalue()


def as_inline_svg(figure: Figure, salt: str) -> str:
    """Its text stays text, so that the browser's fonts draw any script. `salt` parts its ids."""
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": salt, "svg.image_inline": True}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(out := io.StringIO(), format="svg", metadata=no_metadata)
    return "<svg" + out.getvalue().partition("<svg")[2]
