"""A study's files: figures, LaTeX tables, CSV data and one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from v2xlab.reporting.rendering import render_figure, render_latex, render_report
from v2xlab.reporting.tables import ReportTable

REDUCED_BUDGET = "Reduced budget"


@dataclass(frozen=True)
class StudySection:
    """The part of the page for one experiment."""

    tables: dict[str, ReportTable]
    """By the stem of the file name."""
    images: dict[str, dict[str, bytes]]
    """By the stem of the file name, and then by format."""
    notes: Sequence[tuple[str, str]]
    """Pairs of a scheme's label and a note on its results."""


def render_images(figure: Figure, is_reduced: bool) -> dict[str, bytes]:
    """Return `figure` as PDF and PNG. With `is_reduced`, it carries a warning."""
    if is_reduced:
        figure.suptitle(REDUCED_BUDGET, color="#b3261e", weight="bold")
    return {file_format: render_figure(figure, file_format) for file_format in ("pdf", "png")}


def render_study(
    tables: Mapping[str, pd.DataFrame],
    sections: Mapping[str, StudySection],
    claims: ReportTable | None,
    **context: Any,
) -> dict[str, bytes]:
    """Return the files by relative path. `context` completes `templates/study.html.jinja`."""
    files: dict[str, bytes] = {}
    latex_tables = {"claims": claims} if claims else {}
    for section in sections.values():
        latex_tables |= section.tables
        for name, images in section.images.items():
            files |= {f"figures/{name}.{suffix}": content for suffix, content in images.items()}
    files |= {f"tables/{name}.tex": render_latex(x, name) for name, x in latex_tables.items()}
    return files | render_report("study", tables, sections=sections, claims=claims, **context)
