"""An image, or a few lines of text, of the last slot that a wrapper simulated."""

from typing import Any

import jax
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import Split
from v2xlab.envs.base import Environment
from v2xlab.mobility.map_background import MapBackground, get_band_colours, set_map_limits
from v2xlab.mobility.scenes import load_scenes

_SILENT_COLOUR = "#bbbbbb"


def render_frames(
    mode: str, scenario: Scenario, split: Split, env: Environment, state: Any, last_step: Any
) -> list[Any]:
    """Return one frame for each drop.

    `last_step` is None after a reset, and otherwise the last slot's actions and active mask, both
    `[drop, link]`.
    """
    load = np.asarray(env.view(state).load).T
    actions, active = last_step or (np.zeros(load.shape, int), np.zeros(load.shape, bool))
    level, band = divmod(actions, scenario.spectrum.bands)
    power_mw = active * np.asarray(env.levels_mw)[level]
    heading = f"Slot {int(state.slot)} of {env.slots}"
    if mode == "ansi":
        return [_format_text(heading, *x) for x in zip(band, power_mw, load, strict=True)]

    road, fleet = env.road, state.drop.fleet
    origin_m = load_scenes(scenario, split).origin_m if scenario.mobility.trace else np.zeros(2)
    is_present = road.get_presence_mask(fleet)
    position_m = np.where(is_present, road.get_positions_m(fleet)[:2], np.nan).T + origin_m
    station_m = np.broadcast_to(np.asarray(road.get_station_m(fleet)).T + origin_m, (len(load), 2))
    background = MapBackground.from_scenario(scenario)
    roles = jax.tree.map(np.asarray, state.drop.roles)
    band_colours = np.array(get_band_colours(scenario.spectrum.bands))
    colours = np.where(power_mw > 0, band_colours[band], _SILENT_COLOUR)

    def draw_frame(drop: int) -> NDArray:
        tx_m, rx_m, uplink_m = (position_m[drop, x[:, drop]] for x in jax.tree.leaves(roles))
        rx_m = background.find_nearest_image_m(rx_m, tx_m)
        figure = Figure(figsize=(6.4, 6.4), dpi=100)
        axes = figure.add_axes((0.13, 0.09, 0.84, 0.84), title=heading)
        background.draw(axes, road_width=4)
        axes.plot(*position_m[drop].T, ".", color="#777777", markersize=3)
        lines = list(np.stack([tx_m, rx_m], 1))
        axes.add_collection(LineCollection(lines, colors=colours[drop], linewidths=2))
        axes.scatter(tx_m[:, 0], tx_m[:, 1], c=colours[drop], s=20, zorder=3)
        if len(uplink_m):  # A task without uplinks has no base station or dedicated receivers.
            fill = np.where(load[drop] > 0, "white", "#009E73")
            axes.scatter(rx_m[:, 0], rx_m[:, 1], c=fill, edgecolors="black", zorder=3)
            axes.scatter(uplink_m[:, 0], uplink_m[:, 1], c=band_colours, marker="s", zorder=3)
            axes.plot(*station_m[drop], "^", color="black", markersize=10)
        shown_m = np.vstack([tx_m, rx_m, uplink_m])
        set_map_limits(axes, shown_m[~np.isnan(shown_m[:, 0])], np.ones(2))
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3].copy()

    return [draw_frame(drop) for drop in range(len(load))]


def _format_text(heading: str, bands: NDArray, powers_mw: NDArray, loads: NDArray) -> str:
    lines = [heading]
    for link, (band, power_mw, load) in enumerate(zip(bands, powers_mw, loads, strict=True)):
        action = f"band {band} at {10 * np.log10(power_mw):.0f} dBm" if power_mw > 0 else "silent"
        lines.append(f"link {link}: {action}, {100 * load:.0f} % left")
    return "\n".join(lines)
