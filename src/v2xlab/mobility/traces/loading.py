"""Loading of a trace file: format detection, conversion to SI units, validation and caching."""

import functools
import logging
import re
import threading
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from v2xlab.config.roads import TraceSettings
from v2xlab.core.errors import InputError
from v2xlab.core.files import get_file_stamp
from v2xlab.mobility.traces.clock import unwrap_midnight
from v2xlab.mobility.traces.fcd import read_fcd
from v2xlab.mobility.traces.input_stream import InputStream
from v2xlab.mobility.traces.motion import Sample, compute_high_speed
from v2xlab.mobility.traces.ns2 import read_ns2
from v2xlab.mobility.traces.plausibility import ParseResult, check_plausibility
from v2xlab.mobility.traces.rows import SAMPLE_ROWS, RowBuffer
from v2xlab.mobility.traces.tables import read_parquet, read_text_table
from v2xlab.mobility.traces.trace import Trace
from v2xlab.mobility.traces.units import resolve_position_unit, resolve_time_unit

MAX_DURATION_S = 20 * 86_400
_COLUMN_SETTINGS = ("time_column", "id_column", "x_column", "y_column")
_READER_SETTINGS = (*_COLUMN_SETTINGS, "unit", "time_unit", "window", "area")
_CACHE_LOCK = threading.Lock()


def load_trace(path: str | Path, settings: TraceSettings) -> Trace:
    """Read and validate a trace. Recent results are cached while their files are unchanged.

    Args:
        path: SUMO XML, an ns-2 script, a text table or Parquet, optionally gzip-compressed. The
            content determines the format.
        settings: The columns, the units and the part of the file to read.

    Raises:
        InputError: If the file is invalid, or its interpretation is ambiguous or implausible.
    """
    reader_settings = TraceSettings(**{name: getattr(settings, name) for name in _READER_SETTINGS})
    with _CACHE_LOCK:
        return _load_cached(Path(path), get_file_stamp(Path(path)), reader_settings)


@functools.lru_cache(maxsize=4)
def _load_cached(path: Path, stamp: object, settings: TraceSettings) -> Trace:
    rows = RowBuffer(path, settings)
    try:
        _read_rows(rows)
        # Extreme values overflow, and then fail the plausibility check.
        with np.errstate(all="ignore"):
            result = _assemble_trace(rows)
            rows.notes.extend(check_plausibility(result))
    except InputError as error:
        # One of the assumptions in the notes may be the cause.
        raise InputError(" ".join([str(error), *rows.notes])) from None
    if rows.is_truncated:
        rows.notes.append(
            "The file is truncated, and is read up to its last complete step, at "
            f"{result.trace.steps_s[-1]:.10g} s."
        )
        logging.getLogger("v2xlab").warning("%s: %s", path, rows.notes[-1])
    return result.trace


def _read_rows(rows: RowBuffer) -> None:
    with InputStream(rows.path) as stream:
        head = stream.read(2**16)
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    with InputStream(rows.path) as stream:
        if head.startswith(b"PAR1"):
            read_parquet(stream, rows)
        elif text.startswith(b"<"):
            read_fcd(stream, rows)
        elif re.search(rb"(?m)^\s*\$(node_\(|ns_? at|god_)", text):
            read_ns2(stream, rows)
        else:
            read_text_table(stream, rows)


def _assemble_trace(rows: RowBuffer) -> ParseResult:
    """Sort and deduplicate the rows, and convert their units. This empties `rows`."""
    time, vehicle, x, y, line = map(_consume_chunks, rows.chunks)
    steps, order = np.unique(_consume_chunks(rows.steps)), np.arange(len(time))
    if rows.incomplete_step is not None:
        order, steps = order[time != rows.incomplete_step], steps[steps != rows.incomplete_step]
    if not len(order):
        selection = " in trace.window and trace.area" * rows.is_cropped
        truncation = " It is truncated before its first complete step." * rows.is_truncated
        raise InputError(f"{rows.path} contains no vehicle positions{selection}.{truncation}")
    if rows.time_format == "clock" and not rows.schema.layout.has_fixed_units:
        unwrap_midnight(rows, time, steps, vehicle)
    time_unit = resolve_time_unit(rows, steps)
    scale_s, start = time_unit.scale_s, time[order].min()
    if (duration_s := (time.max() - start) * scale_s) > MAX_DURATION_S:
        raise InputError(
            f"{rows.path} spans {duration_s / 86_400:,.0f} days; the limit is "
            f"{MAX_DURATION_S // 86_400}. Check trace.time_unit, or set trace.window."
        )
    head = order[:SAMPLE_ROWS][order[:SAMPLE_ROWS] < SAMPLE_ROWS]
    speed, head_position = _consume_chunks(rows.speeds)[head], np.stack([x[head], y[head]])
    sample = Sample(vehicle[head], (time[head] - start) * scale_s, head_position, speed)
    # The sort key packs the vehicle index and the time in ms. `del` limits the peak memory.
    key = np.rint((time - start) * (1000 * scale_s)).astype(np.int64)
    key |= vehicle.astype(np.int64) << 32
    del time, vehicle
    order = order[np.argsort(key[order], kind="stable")]
    key, position = key[order], np.stack([x[order], y[order]])
    del x, y
    key, position = _remove_duplicates(rows, key, position, line[order])

    vehicle, time_ms = (key >> 32).astype(np.int32), key.astype(np.int32)
    del key, order, line
    unit = resolve_position_unit(rows, position, compute_high_speed(vehicle, time_ms, position))
    is_first_row, ids = np.diff(vehicle, prepend=-1) > 0, rows.list_ids()
    trace = Trace(
        path=rows.path,
        ids=[ids[index] for index in vehicle[is_first_row]],
        vehicle=np.cumsum(is_first_row, dtype=np.int32) - 1,
        time_ms=time_ms,
        position_m=unit.convert_to_metres(position),
        start_s=float(start * scale_s),
        steps_s=steps * scale_s,
        unit=str(unit),
        projection=unit.projection,
        person_rows=rows.person_rows,
        is_truncated=rows.is_truncated,
        notes=rows.notes,  # Shared, because the caller appends further notes.
    )
    sample = sample._replace(position_m=unit.convert_to_metres(head_position))
    return ParseResult(trace, rows, time_unit, unit, sample)


def _consume_chunks(chunks: list[NDArray]) -> NDArray:
    """Concatenate `chunks` and clear the list, which would otherwise double the memory use."""
    column = np.concatenate(chunks) if chunks else np.zeros(0)
    chunks.clear()
    return column


def _remove_duplicates(
    rows: RowBuffer, key: NDArray, position: NDArray, line: NDArray
) -> tuple[NDArray, NDArray]:
    """Drop repeated rows. Two different positions of one vehicle at one time are an error."""
    duplicates = 1 + np.flatnonzero(key[1:] == key[:-1])
    if not len(duplicates):
        return key, position
    conflicts = duplicates[(position[:, duplicates] != position[:, duplicates - 1]).any(axis=0)]
    if len(conflicts):
        row = conflicts[line[conflicts].argmin()]
        current, previous = ("({:.10g}, {:.10g})".format(*position[:, i]) for i in (row, row - 1))
        raise rows.make_error(
            line[row],
            f"the vehicle '{rows.list_ids()[key[row] >> 32]:.40}' is at {current}, but "
            f"{rows.location_unit} {line[row - 1]} gives {previous} for the same time.",
        )
    return np.delete(key, duplicates), np.delete(position, duplicates, axis=1)
