"""Tables, figures and pages as the bytes of a file. The same results give the same bytes."""

import base64
import hashlib
import io
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from matplotlib.figure import Figure

from v2xlab.core.files import hash_file, read_json, write_files_atomically
from v2xlab.reporting.layout import freeze_layout

if TYPE_CHECKING:
    from v2xlab.reporting.tables import ReportTable  # It imports JAX, which `trace` does without.

_LATEX_ESCAPES = str.maketrans(
    {x: f"\\{x}" for x in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "}
    # At the start of a row, these would be parsed as arguments of the preceding line break.
    | {"[": "{[}", "*": "{*}"}
)
_TEMPLATES = Environment(
    loader=PackageLoader("v2xlab.reporting"),
    autoescape=select_autoescape(["html.jinja"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["escape_latex"] = lambda text: text.translate(_LATEX_ESCAPES)
_FIGURE_METADATA: dict[str, dict[str, Any]] = {
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
    "png": {"Software": None},
}


def render_report(
    template: str, tables: Mapping[str, pd.DataFrame], /, **context: Any
) -> dict[str, bytes]:
    """Return, by file name, a CSV file for each table and `report.html`, which embeds them all."""
    files = {f"{name}.csv": render_csv(table) for name, table in tables.items()}
    page = _TEMPLATES.get_template(f"{template}.html.jinja").render(
        context, tables=tables, csv_files=files, to_data_url=to_data_url, version=version("v2xlab")
    )
    return files | {"report.html": page.encode()}


def render_latex(table: "ReportTable", label: str) -> bytes:
    """Return `table` as a LaTeX table with the label `tab:<label>`."""
    widths = [
        3 + max(*map(len, header.split()), *(min(len(x), 40) for x in cells), 0)
        for header, *cells in zip(table.headers, *table.rows, strict=True)
    ]
    template = _TEMPLATES.get_template("table.tex.jinja")
    return template.render(table=table, label=label, widths=widths).encode()


def render_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    texts = table.select_dtypes(exclude="number")
    safe = table.assign(**{name: texts[name].map(escape_formula) for name in texts.columns})
    # Seven digits would round a UTM coordinate to the metre.
    safe = safe.assign(**{x: table[x].map("{:.2f}".format) for x in ("x_m", "y_m") if x in table})
    return safe.to_csv(index=False, float_format="%.7g", lineterminator="\n").encode()


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as `svg`, `pdf` or `png`. Call it within `use_plot_style`."""
    freeze_layout(figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, metadata=_FIGURE_METADATA[file_format])
    return buffer.getvalue()


def to_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def write_report_files(directory: Path, files: dict[str, bytes]) -> None:
    """Write `files` together, and delete those of an earlier report that the user has not edited.

    Args:
        directory: The output directory. It must exist.
        files: The contents, by relative path. The last one, the page, marks the set as complete.
    """
    manifest_path = directory / "written.json"
    old_manifest = read_json(manifest_path) if manifest_path.exists() else {}
    manifest = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    contents = {directory / name: content for name, content in files.items()}
    for path in contents:
        path.parent.mkdir(exist_ok=True)
    write_files_atomically({manifest_path: json.dumps(manifest, indent=2).encode()} | contents)
    for path in (x for glob in ("*.csv", "figures/*", "tables/*") for x in directory.glob(glob)):
        name = path.relative_to(directory).as_posix()
        if name in old_manifest and name not in files and old_manifest[name] == hash_file(path):
            path.unlink()
