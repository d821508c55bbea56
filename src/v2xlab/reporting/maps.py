"""Maps of one drop, with its vehicles and links, and of a trace."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from v2xlab.config.priority import PRIORITY
from v2xlab.config.scenario import Scenario
from v2xlab.mobility.map_background import BUILDING_COLOUR, MapBackground, is_wide, set_map_limits
from v2xlab.mobility.traces.summary import TraceSummary, count_vehicles_over_time
from v2xlab.reporting.layout import WIDTH_IN, create_figure, freeze_layout
from v2xlab.reporting.rendering import render_figure
from v2xlab.reporting.styles import use_plot_style

_ROAD_COLOUR = "#707070"
_SPLIT_COLOURS = ("#0072B2", "#E69F00", "#009E73")
_MAX_TIME_STEPS = 4000
_LINK_COLOUR = "#D55E00"
_MAX_NUMBERED_LINKS = 24
_LABEL_OFFSETS_PT = [(x * r, y * r) for r in (8, 16) for x in (-1, 1) for y in (1, -1)]


def plot_drop_map(
    scenario: Scenario, background: MapBackground, tables: Mapping[str, pd.DataFrame]
) -> Figure:
    """Return the whole map beside a close-up, from the tables `vehicles`, `links` and `station`."""
    vehicles, links = tables["vehicles"].set_index("vehicle"), tables["links"]
    position_m, station_m = vehicles[["x_m", "y_m"]], tables["station"].to_numpy()[0]
    tx_m = position_m.loc[links["tx"]].to_numpy()
    rx_m = background.find_nearest_image_m(position_m.loc[links["rx"]].to_numpy(), tx_m)
    uplink_m = position_m[vehicles["uplink_band"].notna()].to_numpy()
    priority_m = tx_m[list(scenario.link_groups.get(PRIORITY, ()))]
    radios_m = np.vstack([tx_m, rx_m, uplink_m])

    is_stacked = is_wide(background.corners_m)
    figure, (whole, close_up) = create_figure(2, *((2.25, 1) if is_stacked else (4.5, 2)))
    for axes, title, shown_m in (
        (whole, "Whole map", np.vstack([background.corners_m, station_m, radios_m])),
        (close_up, "Close-up", radios_m),
    ):
        background.draw(axes)
        axes.plot(*position_m.to_numpy().T, ".", color="#777777", markersize=2.5, label="vehicle")
        axes.plot(*uplink_m.T, "s", color="#0072B2", markersize=6, label="V2I transmitter")
        axes.plot(*tx_m.T, "o", color=_LINK_COLOUR, markersize=3, label="V2V transmitter")
        if len(priority_m):
            axes.plot(*priority_m.T, "o", c="#882255", mfc="none", mew=2, ms=11, label="priority")
        axes.plot(*station_m, "^", color="black", markersize=8, label="base station")
        arrow = {"arrowstyle": "-|>", "color": _LINK_COLOUR, "connectionstyle": "arc3,rad=0.2"}
        for start_m, end_m in np.stack([tx_m, rx_m], axis=1).tolist():
            axes.annotate("", end_m, start_m, arrowprops=arrow | {"shrinkA": 0, "shrinkB": 0})
        set_map_limits(axes, shown_m, np.array([3.5, 1] if is_stacked else [1, 1.4]))
        axes.set_title(title)
    freeze_layout(figure)
    if len(links) <= _MAX_NUMBERED_LINKS:
        _label_links(close_up, tx_m)
    return figure


def _label_links(axes: Axes, tx_m: NDArray) -> None:
    """Write each link's index at the nearest free position inside `axes`, if there is one."""
    boxes: list[Bbox] = []
    for link, position_m in enumerate(tx_m):
        for offset in _LABEL_OFFSETS_PT:
            text = axes.annotate(str(link), position_m, offset, textcoords="offset points")
            text.set(
                ha="center", va="center", path_effects=[withStroke(linewidth=3, foreground="white")]
            )
            box = text.get_window_extent()
            if not box.count_overlaps(boxes) and axes.bbox.count_contains(box.corners()) == 4:
                boxes.append(box)
                break
            text.remove()


def render_trace_map(summary: TraceSummary, scenario: Scenario, file_format: str) -> bytes:
    """Return the figure of a trace as `svg`, `pdf` or `png`."""
    with use_plot_style():
        figure = _plot_trace_map(summary, MapBackground.from_scenario(scenario))
        return render_figure(figure, file_format)


def _plot_trace_map(summary: TraceSummary, background: MapBackground) -> Figure:
    """Return the map above the number of vehicles over time, with the three time splits shaded."""
    trace, stations_m = summary.data, np.array(summary.stations_m)
    shape = np.array([3.5, 1] if is_wide(background.corners_m) else [1.15, 1])
    height_in = 6.2 * shape[1] / shape[0]
    figure = Figure(figsize=(WIDTH_IN, height_in + 2.4), layout="constrained")
    map_axes, count_axes = figure.subplots(2, height_ratios=(height_in, 1.4))

    background.draw(map_axes, 1.5, _ROAD_COLOUR)
    map_axes.fill([], [], color=_ROAD_COLOUR, label="road")
    if background.buildings_m:
        map_axes.fill([], [], color=BUILDING_COLOUR, label="building")
    map_axes.plot(*stations_m.T, "^", color="#D55E00", markersize=8, label="base station")
    set_map_limits(map_axes, np.vstack([background.corners_m, stations_m]), shape)
    map_axes.set_title(trace.path.name + f", in {summary.projection}" * bool(summary.projection))

    times_ms, counts = count_vehicles_over_time(trace)
    shown = slice(None, None, 1 + len(counts) // _MAX_TIME_STEPS)
    times_s = trace.start_s + np.append(times_ms[shown], trace.time_ms.max()) / 1000
    count_axes.step(times_s, np.append(counts[shown], counts[-1]), where="post", color="#333333")
    for (name, split), colour in zip(summary.stretches.items(), _SPLIT_COLOURS, strict=True):
        count_axes.axvspan(split.from_s, split.to_s, color=colour, alpha=0.2, lw=0, label=name)
    count_axes.set(xlabel="Time (s)", ylabel="Vehicles on the road", ylim=(0, None), xmargin=0)
    return figure
