"""Rasterization of building footprints, and the check that a trace's vehicles avoid them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from v2xlab.config.roads import TraceSettings
from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.trace import Trace

MIN_CELL_M = 0.5
MAX_CELLS = 2**24
_COARSE_CELL_M = 2.0
_SAMPLE_SIZE = 100_000
# Passages, tunnels and position noise put some vehicles inside buildings.
_WARNING_FRACTION, _MAX_FRACTION = 0.01, 0.25


def rasterize_outlines(outlines_m: Sequence[NDArray], size_m: NDArray) -> tuple[NDArray, float]:
    """Rasterize polygons, each `[vertex, 2]`, over the area from (0, 0) to `size_m`.

    Returns:
        Whether each cell is occupied, `[column, row]`, and the side length of a cell in metres.
    """
    from PIL import Image, ImageDraw  # Slow to import, and few scenarios need it.

    cell_m = max(MIN_CELL_M, math.sqrt(np.prod(size_m + 1) / MAX_CELLS))
    column_count, row_count = (size_m // cell_m + 1).astype(int)
    image = Image.new("1", (column_count, row_count))
    canvas = ImageDraw.Draw(image)
    for outline_m in outlines_m:
        if (outline_m.max(axis=0) >= 0).all() and (outline_m.min(axis=0) <= size_m).all():
            canvas.polygon(np.floor(outline_m / cell_m).ravel().tolist(), fill=1)
    return np.asarray(image).T, cell_m


def rasterize_buildings(
    trace: Trace, settings: TraceSettings, outlines_m: Sequence[NDArray]
) -> tuple[tuple[NDArray, float], list[str]]:
    """Rasterize the buildings over the bounding box of `trace`, and validate them against it.

    The check uses the raster that determines LOS, so it also detects cells that cover streets.

    Returns:
        The result of `rasterize_outlines`, and any warnings.

    Raises:
        InputError: If more than a quarter of the visited cells are occupied.
    """
    low_m, high_m = trace.corners_m
    is_occupied, cell_m = rasterize_outlines([x - low_m for x in outlines_m], high_m - low_m)
    position_m = trace.position_m[:, :: 1 + len(trace.vehicle) // _SAMPLE_SIZE]
    cells = ((position_m - low_m[:, None]) // cell_m).astype(int)
    # Each cell counts once, so that vehicles parked in a garage do not dominate.
    fraction = is_occupied[tuple(np.unique(cells, axis=1))].mean()
    notes = []
    if cell_m > _COARSE_CELL_M:
        notes.append(
            f"Buildings are rasterized on cells of {cell_m:.1f} m, which can block narrow streets; "
            "a smaller trace.area gives finer cells."
        )
    if fraction > _MAX_FRACTION:
        message = (
            f"{fraction:.0%} of the positions of {trace.path} lie inside the buildings of "
            f"{settings.buildings}. Generate the polygons with polyconvert --net-file, from the "
            "network that the trace was recorded on."
        )
        raise InputError(" ".join([message, *notes]))
    if fraction > _WARNING_FRACTION:
        notes.append(f"{fraction:.0%} of the positions lie inside buildings, and have no LOS.")
    return (is_occupied, cell_m), notes
