"""Panels and legends, arranged so that no label overlaps another or leaves the figure."""

import math
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Bbox

WIDTH_IN = 7.16
"""The width of every figure: the two columns of a journal's page."""
_MAX_LEGEND_COLUMNS = 6
_MAX_NUMBER_LENGTH = 6
_MIN_LINE_LENGTH = 12
_MAX_LAYOUT_PASSES = 5


def create_figure(
    panel_count: int, row_height_in: float, column_count: int = 2
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels, row by row."""
    column_count = min(column_count, panel_count)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(WIDTH_IN, row_height_in * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, 1 + x) for x in range(panel_count)]


def freeze_layout(figure: Figure) -> None:
    """Wrap the labels, add the legend and resolve overlapping ticks. Later calls do nothing."""
    if figure.get_layout_engine() is None:
        return
    FigureCanvasAgg(figure)  # It measures text.
    _add_legend(figure)
    for _ in range(_MAX_LAYOUT_PASSES):
        figure.draw_without_rendering()
        if not _fit_labels(figure):
            break
    figure.set_layout_engine(None)
    for axes in figure.axes:
        for text in _find_overlapping(_list_ticks(axes)):
            text.set_visible(False)


def _add_legend(figure: Figure) -> None:
    """Add the entries of all panels below them, in as many columns as fit."""
    entries = {
        textwrap.fill(label, 40): handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    for column_count in range(min(len(entries), _MAX_LEGEND_COLUMNS), 0, -1):
        legend = figure.legend(
            entries.values(), entries, loc="outside lower center", ncols=column_count
        )
        if legend.get_window_extent().width < 0.98 * figure.bbox.width or column_count == 1:
            figure.set_figheight(figure.get_figheight() + _get_height_in(legend))
            return
        legend.remove()


def _fit_labels(figure: Figure) -> bool:
    """Wrap long labels and rotate overlapping words. Return whether the layout is outdated."""
    wrapped = [
        _wrap_label(text, axes, dimension)
        for axes in figure.axes
        for text, dimension in ((axes.title, 0), (axes.xaxis.label, 0), (axes.yaxis.label, 1))
    ]
    row_growth_in = {}
    for axes in filter(_has_overlapping_words, figure.axes):
        axes.tick_params("x", labelrotation=90)
        row_growth_in[axes.bbox.y0] = max(map(_get_height_in, _list_ticks(axes)))
    figure.set_figheight(figure.get_figheight() + sum(row_growth_in.values()))
    return any(wrapped) or bool(row_growth_in)


def _wrap_label(text: Text, axes: Axes, dimension: int) -> bool:
    """Wrap `text` to the width (0) or the height (1) of `axes`. Return whether it changed."""
    label = text.get_text()
    for line_length in range(len(label) - 1, _MIN_LINE_LENGTH, -2):
        if text.get_window_extent().size[dimension] <= 1.05 * axes.bbox.size[dimension]:
            break
        text.set_text(textwrap.fill(label, line_length))
    return text.get_text() != label


def _get_height_in(artist: Any) -> float:
    return artist.get_window_extent().height / artist.figure.dpi


def _list_ticks(axes: Axes) -> list[Text]:
    return [text for text in axes.get_xticklabels() if text.get_text()]


def _has_overlapping_words(axes: Axes) -> bool:
    """Labels that are longer than a number cannot be inferred from their neighbours."""
    overlapping = _find_overlapping([x for x in _list_ticks(axes) if not x.get_rotation()])
    return any(
        len(x.get_text()) > _MAX_NUMBER_LENGTH or x.get_text().isalpha() for x in overlapping
    )


def _find_overlapping(texts: list[Text]) -> list[Text]:
    """Return the texts that must be hidden, given that earlier ones take precedence."""
    boxes: list[Bbox] = []
    overlapping = []
    for text in texts:
        box = text.get_window_extent().padded(1)
        if box.count_overlaps(boxes):
            overlapping.append(text)
        else:
            boxes.append(box)
    return overlapping
