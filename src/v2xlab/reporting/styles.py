"""The style of all figures, a distinct style for each scheme, and marks for estimates."""

import colorsys
import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

Style = dict[str, Any]
"""The keyword arguments of `Axes.plot` for one scheme, with its legend label."""
Styles = Mapping[Any, Style]
SILENT = "silent"
"""The policy that never transmits. It bounds the V2I rate, and would compress any other axis."""

_RC_PARAMS = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.handlelength": 3,
    "lines.linewidth": 1.1,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "savefig.dpi": 200,
    "svg.hashsalt": "v2xlab",  # Without it, the identifiers in an SVG file are random.
    "text.parse_math": False,  # Users' names and labels are plain text.
}
_REFERENCE_STYLES = {SILENT: ("#999999", "x", ":"), "random": ("#333333", "h", ":")}
# Okabe and Ito's palette and Tol's come first, because colour-blind readers can tell them apart.
_COLOURS = (
    *("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933"),
    *("#332288", "#E6194B", "#8C510A", "#911EB4", "#7FD13B", "#00CED1", "#F032E6", "#14532D"),
)
_MARKERS = "os^DvP*<X>pd"
_DASHES: tuple[Any, ...] = ("-", "--", "-.", (0, (6, 2, 1, 2, 1, 2)), (0, (2, 1)))
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def use_plot_style(*changes: dict[str, Any]) -> AbstractContextManager:
    """Return a context with the package's Matplotlib settings, whatever the user's own are."""
    return matplotlib.style.context(["default", _RC_PARAMS, *changes])


def assign_styles(labels: Mapping[Any, str]) -> dict[Any, Style]:
    """Return a distinct colour and marker for each scheme, given its label.

    Markers and dashes also tell the schemes apart in greyscale. Markers are filled for the first
    12 schemes, hollow for the next 12, and then half filled.
    """
    hues = (to_hex(colorsys.hsv_to_rgb(x * _GOLDEN_RATIO % 1, 0.5, 0.8)) for x in itertools.count())
    fills = ("full", "none", "left", "right", "top", "bottom")
    markers = itertools.cycle(itertools.product(fills, _MARKERS))
    unused = zip(itertools.chain(_COLOURS, hues), markers, itertools.cycle(_DASHES))
    styles = {}
    for name, label in labels.items():
        if name in _REFERENCE_STYLES:
            fill, (colour, marker, dashes) = "none", _REFERENCE_STYLES[name]
        else:
            colour, (fill, marker), dashes = next(unused)
        # Matplotlib omits a label from the legend if it starts with an underscore.
        label = f" {label}" if label.startswith("_") else label
        styles[name] = {"color": colour, "marker": marker, "fillstyle": fill, "label": label}
        styles[name]["linestyle"] = dashes
    return styles


def draw_band(axes: Axes, x: pd.Series, rows: pd.DataFrame, style: Style) -> None:
    """Draw the estimates in `rows` against `x`, as a line within a shaded interval."""
    axes.plot(x, rows["mean"], **style)
    axes.fill_between(x, rows["low"], rows["high"], color=style["color"], alpha=0.15, linewidth=0)


def draw_error_bars(
    axes: Axes, positions: Any, rows: pd.DataFrame, style: Style, *, is_vertical: bool = True
) -> None:
    """Draw the estimates in `rows` at `positions`. An infinite end is an arrow to the edge."""
    order = slice(None, None, 1 if is_vertical else -1)
    errors = np.maximum([rows["mean"] - rows["low"], rows["high"] - rows["mean"]], 0)
    bars: Style = {"yerr" if is_vertical else "xerr": np.where(np.isinf(errors), 0, errors)}
    x, y = (np.asarray(positions), rows["mean"].to_numpy())[order]
    axes.errorbar(x, y, capsize=1.5, elinewidth=0.7, capthick=0.7, **bars, **style)
    arrow = {"arrowstyle": "->", "color": style["color"], "lw": 0.7, "shrinkA": 0, "shrinkB": 0}
    coordinates: Any = ("data", "axes fraction")[order]
    for edge, index in np.argwhere(np.isinf(errors)):
        tip: Any = (np.asarray(positions)[index], edge)[order]
        axes.annotate("", tip, (x[index], y[index]), coordinates, "data", arrowprops=arrow)
