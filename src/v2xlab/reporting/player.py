"""The data of the report's slot player, which `templates/player.js` draws."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.envs.links import Roles
from v2xlab.mobility.map_background import (
    MapBackground,
    compute_corners_m,
    get_band_colours,
    is_wide,
)
from v2xlab.reporting.rendering import render_figure, to_data_url

_MAX_BROADCASTERS = 120


class Replay(NamedTuple):
    """One policy in the last period of the first test drop. An absent vehicle's position is NaN."""

    start_m: NDArray
    """`[vehicle, 2]`: the positions at the start of the episode."""
    station_m: NDArray
    """`[2]`: the position of the base station."""
    roles: Roles
    """The vehicles of each link and uplink, without the drop axis."""
    slots: NDArray
    """`[frame]`: the index of each shown slot in the period."""
    positions_m: NDArray
    """`[frame, vehicle, 2]`: the transmitters, receivers, uplink vehicles and then some others."""
    records: Any
    """A `SlotRecord` of arrays `[frame, ..., drop]`, with one drop."""


def build_player_data(
    scenario: Scenario, background: MapBackground, replays: Mapping[str, Replay]
) -> dict[str, Any]:
    """Return a JSON document. It shows packets if the records hold receptions, or else links."""
    first = next(iter(replays.values()))
    build_view = _build_packets if hasattr(first.records, "decoded_from") else _build_links
    positions_m, radio_count, data = build_view(scenario, background, replays)
    shown_m = positions_m[:, :radio_count].reshape(-1, 2)
    shape = np.array([4.0, 1.0] if is_wide(shown_m) else [1.0, 1.0])
    corners_m = compute_corners_m(shown_m, shape)
    backdrop = Figure(figsize=shape * (4 if shape[0] == 1 else 2))
    axes = backdrop.add_axes((0, 0, 1, 1), xlim=corners_m[:, 0], ylim=corners_m[:, 1])
    axes.set_axis_off()
    background.draw(axes, road_width=3)
    is_static = np.allclose(positions_m, positions_m[0], rtol=0, atol=0.05, equal_nan=True)
    return data | {
        "backdrop": to_data_url("image/png", render_figure(backdrop, "png")),
        "aspect": float(shape[0]),
        "corners": corners_m.round(1).tolist(),
        "colours": get_band_colours(scenario.spectrum.bands),
        "timesMs": ((first.slots + 1) * scenario.traffic.slot_ms).round(3).tolist(),
        "positions": [
            [None if np.isnan(x[0]) else x.round(1).tolist() for x in frame]
            for frame in (positions_m[:1] if is_static else positions_m)
        ],
    }


def _build_links(
    scenario: Scenario, background: MapBackground, replays: Mapping[str, Replay]
) -> tuple[NDArray, int, dict[str, Any]]:
    first = next(iter(replays.values()))
    link_count, traffic = scenario.links.count, scenario.traffic
    positions_m, rx = first.positions_m.copy(), slice(link_count, 2 * link_count)
    positions_m[:, rx] = background.find_nearest_image_m(
        positions_m[:, rx], positions_m[:, :link_count]
    )

    def describe_links(records: Any) -> dict[str, list]:
        power_mw = records.sent.power_mw[..., 0]
        backoff_db = scenario.power.v2v_max_dbm - 10 * np.log10(np.maximum(power_mw, 1e-9))
        load = np.ones_like(power_mw)
        if traffic.has_payload:
            load = records.left_bits[..., 0] / traffic.payload_bits
        return {
            "band": np.where(power_mw > 0, records.sent.band[..., 0], -1).tolist(),
            "backoffDb": backoff_db.round().astype(int).tolist(),
            # It is rounded up, so that only a link that has delivered shows 0.
            "loadPercent": np.ceil(100 * load).astype(int).tolist(),
            "v2iMbps": records.v2i_rate_mbps.sum(axis=(1, 2), dtype=float).round(1).tolist(),
            "v2vMbps": records.v2v_rate_mbps.sum(axis=(1, 2), dtype=float).round(1).tolist(),
        }

    policies = [{"name": name} | describe_links(x.records) for name, x in replays.items()]
    data = {"links": link_count, "hasPayload": traffic.has_payload, "policies": policies}
    data["station"] = first.station_m.round(1).tolist()
    return positions_m, 2 * link_count + len(first.roles.uplink), data


def _build_packets(
    scenario: Scenario, background: MapBackground, replays: Mapping[str, Replay]
) -> tuple[NDArray, int, dict[str, Any]]:
    """The vehicles that are shown surround the one nearest to the median position."""
    first, range_m = next(iter(replays.values())), scenario.broadcast.range_m
    all_m = first.positions_m[0, : len(first.roles.tx)]
    centre_m = all_m[np.nanargmin(np.hypot(*(all_m - np.nanmedian(all_m, axis=0)).T))]
    offset_m = np.abs(all_m - centre_m).max(axis=1)
    shown = np.argsort(offset_m)[: min((offset_m <= 1.5 * range_m).sum(), _MAX_BROADCASTERS)]
    distance_m = np.linalg.norm(all_m[shown, None] - all_m[shown], axis=-1)
    is_in_range = (distance_m < range_m) & ~np.eye(len(shown), dtype=bool)

    def list_packets(records: Any, frame: int) -> list[list]:
        """Return each packet's transmitter, band, and the receivers that decoded and missed it."""
        packets = []
        for index in np.flatnonzero(records.sent.power_mw[frame, shown, 0] > 0).tolist():
            band = int(records.sent.band[frame, shown[index], 0])
            is_decoded = records.decoded_from[frame, band, shown, 0] == shown[index]
            receivers = (np.flatnonzero(is_in_range[index] & x) for x in (is_decoded, ~is_decoded))
            packets.append([index, band, *(x.tolist() for x in receivers)])
        return packets

    policies = [
        {"name": name, "packets": [list_packets(x.records, i) for i in range(len(x.slots))]}
        for name, x in replays.items()
    ]
    return all_m[None, shown], len(shown), {"policies": policies}
