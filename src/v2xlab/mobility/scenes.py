"""Selection of the scenes of a trace: the start times and base stations of its drops."""

import dataclasses
import functools
import math
import threading
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from v2xlab.config.roads import MAX_VEHICLES, TraceSettings
from v2xlab.config.scenario import Scenario
from v2xlab.config.sidelink import MAX_BROADCASTERS
from v2xlab.core.errors import InputError
from v2xlab.core.files import get_file_stamp
from v2xlab.core.random import Split
from v2xlab.mobility.buildings import Buildings
from v2xlab.mobility.trace_road import Recording
from v2xlab.mobility.traces.building_raster import rasterize_buildings
from v2xlab.mobility.traces.polygons import load_outlines
from v2xlab.mobility.traces.segments import Segments, build_segments, get_time_split_ms
from v2xlab.mobility.traces.stations import find_nearest_station_m, locate_stations_m
from v2xlab.mobility.traces.trace import Trace

SCENE_COUNT = 2048
_MAX_ROAD_DISTANCE_M = 1000.0
_HELD_OUT_SPLITS = {Split.VALIDATION: "validation", Split.TEST: "test"}
_CACHE_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Scenes:
    """The scenes of one time split."""

    recording: Recording
    """The arrays that the mobility model reads."""
    vehicle_count: int
    """The number of vehicles in a drop, including absent ones."""
    origin_m: NDArray
    """The position of the recording's origin in the trace's coordinates, `[2]`."""
    notes: list[str]
    """Statements for the results on how the trace was read and sampled."""


class _SceneSpec(NamedTuple):
    """The rules that select the scenes and their vehicles."""

    duration_ms: int
    stations_m: tuple[tuple[float, ...], ...]
    min_count: int
    """A valid scene has this many vehicles that are present for the whole drop."""
    target_count: int
    """Vehicles beyond `radius_m` are included until this count is reached."""
    max_count: int
    radius_m: float
    includes_transient: bool
    """Whether a scene includes the vehicles that enter or leave during the drop."""


class _TooFewVehiclesError(Exception):
    """Its arguments are the message and the maximum vehicle count of any scene."""


def load_scenes(scenario: Scenario, split: Split) -> Scenes:
    """Return the scenes of `scenario.mobility.trace`. Recent results are cached.

    Args:
        scenario: The settings.
        split: The time split to sample. Adaptation uses the training split.

    Raises:
        InputError: If the trace is invalid, or the split is too short or has too few vehicles.
    """
    trace, links, min_count = _load_trace(scenario), scenario.links, scenario.vehicle_count
    limits = (2 * min_count, MAX_VEHICLES, links.cell_radius_m + 2 * links.length_m, False)
    if scenario.is_every_vehicle_an_agent:
        limits = (MAX_BROADCASTERS, MAX_BROADCASTERS, math.inf, True)
    stations_m = tuple(map(tuple, locate_stations_m(trace, scenario)))
    spec = _SceneSpec(
        math.ceil(1000 * scenario.drop_duration_s - 1e-6), stations_m, min_count, *limits
    )
    settings, split_name = scenario.trace, _HELD_OUT_SPLITS.get(split, "training")
    stamp = _get_buildings_stamp(settings)
    try:
        with _CACHE_LOCK:
            scenes = _build_scenes(trace, settings, stamp, split_name, spec)
    except _TooFewVehiclesError as error:
        message, max_count = error.args
        raise InputError(f"{message} {_suggest_link_count(scenario, max_count)}") from None
    if scenario.mobility.has_density_based_count:
        return scenes
    return dataclasses.replace(scenes, vehicle_count=min_count)


def locate_on_trace(scenario: Scenario, position_m: NDArray) -> tuple[Recording, NDArray, NDArray]:
    """Convert positions on the map of a trace to the inputs of its geometry methods.

    Args:
        scenario: The settings.
        position_m: The positions in the trace's coordinates, `[2, vehicle]`.

    Returns:
        A recording that contains only the buildings; the poses, `[4, vehicle]`, each with the
        heading of the nearest recorded position; and the base station nearest their centroid.
    """
    from scipy.spatial import KDTree  # Slow to import, and only `budget` needs it.

    trace, settings = _load_trace(scenario), scenario.trace
    segments, origin_m = build_segments(trace, settings, 0, trace.time_ms.max()), trace.corners_m[0]
    position_m, stations_m = position_m.T - origin_m, locate_stations_m(trace, scenario) - origin_m
    distance_m, nearest = KDTree(segments.start_m.T, balanced_tree=False).query(position_m)
    if distance_m.max() > _MAX_ROAD_DISTANCE_M:
        raise InputError(
            f"Vehicle {distance_m.argmax()} is {distance_m.max():,.0f} m from every road of "
            f"{trace.path.name}. Give positions_m in the coordinates that 'v2xlab trace' prints."
        )
    buildings, _ = _load_buildings(trace, settings, _get_buildings_stamp(settings))
    unused: Any = None
    recording = Recording(unused, unused, unused, unused, unused, buildings)
    poses = np.concatenate([position_m.T, segments.heading[:, nearest]])
    return recording, poses, find_nearest_station_m(stations_m, position_m.mean(axis=0))


def _load_trace(scenario: Scenario) -> Trace:
    from v2xlab.mobility.traces.loading import load_trace  # Its libraries are slow to import.

    return load_trace(scenario.mobility.trace, scenario.trace)


@functools.lru_cache(maxsize=6)
def _build_scenes(
    trace: Trace, settings: TraceSettings, stamp: object, split_name: str, spec: _SceneSpec
) -> Scenes:
    start_ms, end_ms = get_time_split_ms(trace, settings, split_name)
    interval = trace.format_interval(start_ms, end_ms)
    subject = f"The {split_name} split of {trace.path.name}, {interval},"
    if end_ms - start_ms < spec.duration_ms:
        raise InputError(
            f"{subject} is shorter than the drop duration of {spec.duration_ms / 1000:g} s. "
            "Increase its fraction in trace.split, or shorten the drop."
        )
    segments, origin_m = build_segments(trace, settings, start_ms, end_ms), trace.corners_m[0]
    times_ms = np.linspace(start_ms, end_ms - spec.duration_ms, SCENE_COUNT).astype(np.int32)
    valid, max_count = _find_valid_scenes(segments, times_ms, spec.stations_m - origin_m, spec)
    if not valid:
        raise _TooFewVehiclesError(
            f"{subject} has at most {max_count} vehicles that are present for a whole drop, but "
            f"the scenario needs {spec.min_count}.",
            max_count,
        )
    buildings, building_notes = _load_buildings(trace, settings, stamp)
    notes = [*trace.notes, *building_notes, f"{subject} is the source of the drops."]
    if len(valid) < SCENE_COUNT:
        notes.append(
            f"Only {len(valid) / SCENE_COUNT:.1%} of that interval has the required "
            f"{spec.min_count} vehicles. The remainder is excluded."
        )

    scene_ms, station_m, members = zip(*(valid * SCENE_COUNT)[:SCENE_COUNT], strict=True)
    vehicle_count = min(16 * math.ceil(max(map(len, members)) / 16), spec.max_count)
    scene_segments = np.full((SCENE_COUNT, vehicle_count), len(segments.is_last), np.int32)
    for row, indices in zip(scene_segments, members, strict=True):
        row[: len(indices)] = indices
    recording = Recording(
        segments=jax.device_put(_append_padding(segments)),
        scene_ms=jax.device_put(np.array(scene_ms, np.int32)),
        scene_station_m=jax.device_put(np.array(station_m, np.float32).T),
        scene_segments=jax.device_put(scene_segments),
        scene_count=jax.device_put(np.int32(len(valid))),
        buildings=buildings,
    )
    return Scenes(recording, vehicle_count, origin_m, notes)


def _suggest_link_count(scenario: Scenario, vehicle_count: int) -> str:
    for count in range(scenario.links.count - 1, 0, -1):
        links = scenario.links.model_copy(update={"count": count})
        if scenario.model_copy(update={"links": links}).vehicle_count <= vehicle_count:
            return f"Set links.count={count} or less, or change trace.split."
    return "Lower links.count, spectrum.bands or mobility.vehicles, or change trace.split."


def _find_valid_scenes(
    segments: Segments, times_ms: NDArray, stations_m: NDArray, spec: _SceneSpec
) -> tuple[list[tuple[int, NDArray, NDArray]], int]:
    """Return each valid scene's time, station and segments, and the maximum vehicle count."""
    last = np.flatnonzero(segments.is_last)
    first = np.append(0, last[:-1] + 1)
    entry_ms, exit_ms = segments.start_ms[first], segments.end_ms[last]
    # The key is sorted, so one search finds the current segment of every track.
    key = np.repeat(np.arange(len(last)) << 32, last - first + 1) | segments.end_ms
    scenes, max_count, rng = [], 0, np.random.default_rng(0)
    for time_ms in times_ms.tolist():
        is_selected = (entry_ms <= time_ms) & (exit_ms >= time_ms + spec.duration_ms)
        max_count = max(max_count, count := int(is_selected.sum()))
        if count < spec.min_count:
            continue
        if spec.includes_transient:
            is_selected = (entry_ms <= time_ms + spec.duration_ms) & (exit_ms >= time_ms)
        segment = key.searchsorted(np.flatnonzero(is_selected) << 32 | time_ms)
        position_m = segments.start_m[:, segment]
        # Selecting the station of a random vehicle weights the cells by their traffic.
        station_m = find_nearest_station_m(stations_m, position_m[:, rng.integers(len(segment))])
        distance_m = np.hypot(*(position_m - station_m[:, None]))
        count = min(max((distance_m <= spec.radius_m).sum(), spec.target_count), spec.max_count)
        scenes.append((time_ms, station_m, segment[np.argsort(distance_m)[:count]]))
    return scenes, max_count


def _append_padding(segments: Segments) -> Segments:
    """Append a segment that ends before time 0, so that its vehicle is never present."""
    padded = (
        np.insert(values, values.shape[-1], fill_value, axis=-1)
        for values, fill_value in zip(segments, (-1, -1, 0, 0, 0, True), strict=True)
    )
    return Segments(*padded)


def _get_buildings_stamp(settings: TraceSettings) -> object:
    return settings.buildings and get_file_stamp(Path(settings.buildings))


@functools.lru_cache(maxsize=2)
def _load_buildings(
    trace: Trace, settings: TraceSettings, stamp: object
) -> tuple[Buildings | None, list[str]]:
    """Return the buildings and their notes. `stamp` invalidates the cache if the file changes."""
    if not settings.buildings:
        return None, []
    raster, notes = rasterize_buildings(trace, settings, load_outlines(trace, settings))
    return Buildings.from_raster(*raster), notes
