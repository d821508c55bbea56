"""The reader for building footprints in a SUMO polygon file."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from v2xlab.config.roads import TraceSettings
from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.input_stream import InputStream
from v2xlab.mobility.traces.trace import Trace
from v2xlab.mobility.traces.xml_stream import XmlStream

MAX_VERTICES = 10_000_000
_MARGIN_M = 100.0
# OpenStreetMap values of `building` that have no walls.
_OPEN_STRUCTURE = re.compile(r"building\.(no|roof|carport|canopy)\b")


def load_outlines(trace: Trace, settings: TraceSettings) -> list[NDArray]:
    """Return the vertices of each building in `settings.buildings`.

    Returns:
        One array `[vertex, 2]` for each building, in metres in the coordinates of `trace`.

    Raises:
        InputError: If the file is invalid, or has no building near the trace.
    """
    path = Path(settings.buildings)
    outlines, location, is_in_degrees = _read_polygons(path, settings.building_types)
    vertices = np.concatenate(outlines).T
    is_in_degrees |= bool(np.abs(vertices).max() <= 360 and np.ptp(vertices, axis=1).max() < 2)
    low_m, high_m = trace.corners_m[0] - _MARGIN_M, trace.corners_m[1] + _MARGIN_M
    for vertices_m in _list_candidate_positions(path, vertices, location, is_in_degrees, trace):
        if ((low_m <= vertices_m.T) & (high_m >= vertices_m.T)).all(axis=1).any():
            return np.split(vertices_m.T, np.cumsum([len(outline) for outline in outlines[:-1]]))
    raise InputError(
        f"The buildings of {path} do not overlap the area of {trace.path}. Generate them with "
        "polyconvert --net-file, from the network that the trace was recorded on."
    )


def _list_candidate_positions(
    path: Path, vertices: NDArray, location: dict[str, str], is_in_degrees: bool, trace: Trace
) -> list[NDArray]:
    """Return `vertices` in the trace's coordinates, for each coordinate system that may apply.

    SUMO writes degrees, projected metres, or projected metres plus the network's offset.
    """
    from pyproj import Proj
    from pyproj.exceptions import CRSError

    try:
        offset_m = np.array(location.get("netOffset", "0,0").split(",")[:2], float).reshape(2, 1)
        definition = location.get("projParameter", "!")
        projection = Proj(definition) if definition.startswith("+proj") else None
    except (ValueError, CRSError) as error:
        raise InputError(f"{path} has an invalid <location>: {error}") from None
    if trace.projection:
        if is_in_degrees:
            return [trace.projection(vertices)]
        if not projection:
            return [vertices]
        x_m, y_m = vertices - offset_m
        return [trace.projection(np.array(projection(x_m, y_m, inverse=True)))]
    if not is_in_degrees:
        return [vertices, vertices - offset_m]
    if not projection:
        raise InputError(
            f"{path} is in degrees and {trace.path} is not, but no <location> defines a "
            "projection. Copy that element from the network file into the polygon file."
        )
    projected_m = np.array(projection(*vertices))
    return [projected_m + offset_m, projected_m]


def _read_polygons(path: Path, types: tuple[str, ...]) -> tuple[list[NDArray], dict, bool]:
    """Return the outlines of `types`, the attributes of <location>, and whether `geo` is set."""
    outlines: list[NDArray] = []
    location: dict[str, str] = {}
    skipped_types: Counter[str] = Counter()
    is_in_degrees, vertex_count, prefixes = False, 0, tuple(name.lower() for name in types)

    def on_element(name: str, attributes: dict[str, str]) -> None:
        nonlocal is_in_degrees, vertex_count
        if name == "location":
            location.update(attributes)
        if name != "poly":
            return
        polygon_type = attributes.get("type", "").lower()
        # A structure without walls is included only if `types` has its full type.
        match = _OPEN_STRUCTURE.match(polygon_type)
        is_building = match[0] in prefixes if match else polygon_type.startswith(prefixes)
        if polygon_type and not is_building:
            skipped_types[polygon_type if match else polygon_type.partition(".")[0]] += 1
            return
        is_in_degrees |= attributes.get("geo", "").lower() in ("1", "true")
        try:
            points = [point.split(",")[:2] for point in attributes["shape"].split()]
            outline = np.asarray_chkfinite(points, float).reshape(len(points), 2)
        except ValueError:
            raise xml.make_error("the attribute 'shape' is not a list of x,y points.") from None
        if (vertex_count := vertex_count + len(outline)) > MAX_VERTICES:
            raise xml.make_error(f"the vertex count exceeds the limit of {MAX_VERTICES:,}.")
        if len(outline) >= 3:
            outlines.append(outline)

    with InputStream(path) as stream:
        xml = XmlStream(stream)
        for _ in xml.parse_blocks(on_element):
            pass
    if xml.is_truncated:
        raise InputError(f"{path} is truncated, so buildings are missing.")
    if not outlines:
        names = ", ".join(f"{name:.30}" for name, _ in skipped_types.most_common(10)) or "none"
        raise InputError(
            f"{path} has no <poly> whose type is in trace.building_types. Its types: {names}."
        )
    return outlines, location, is_in_degrees
