"""The readers for tables: delimited text and Parquet."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.columns import WKT_POINT, build_schema
from v2xlab.mobility.traces.delimited import is_truncated, parse_block, parse_trajectory_block
from v2xlab.mobility.traces.header import detect_format, split_line
from v2xlab.mobility.traces.input_stream import InputStream
from v2xlab.mobility.traces.non_vehicles import NonVehicleFilter, is_filled
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.schema import SPEED_ROLES
from v2xlab.mobility.traces.values import parse_numbers, parse_speeds, parse_times

_BATCH_ROWS = 2**18
# A Parquet file may exceed the row limit by this factor if only a part of it is selected.
_MAX_CROP_FACTOR = 30


def read_text_table(stream: InputStream, rows: RowBuffer) -> None:
    """Parse the delimited text in `stream` into `rows`."""
    text_format, partial_line = None, ""
    for first_line, block in stream.iter_blocks():
        if text_format is None:
            text_format = detect_format(rows, block)
            rows.schema, rows.has_decimal_commas = text_format.schema, text_format.separator == ";"
            table, first_line = _TableConverter(rows), text_format.first_data_line
            block = "".join(block.split("\n", first_line - 1)[first_line - 1 :])
        is_wide = text_format.repeated_index is not None
        complete, newline, last = block.rpartition("\n")
        if last.strip() and (
            stream.is_truncated or (not is_wide and is_truncated(last, complete, text_format))
        ):
            block, partial_line = complete + newline, last
        parse = parse_trajectory_block if is_wide else parse_block
        table.add_frame(parse(rows, text_format, table.roles, first_line, block))
    rows.is_truncated |= stream.is_truncated or bool(partial_line)
    if text_format is None:
        return
    table.non_vehicles.add_note()
    if rows.is_truncated and table.is_sorted_by_time:
        cells = split_line(partial_line, text_format.separator)
        index = rows.schema.get_cell_index("time")
        is_new_step = index < len(cells) - 1 and (
            parse_times(rows, [cells[index]], np.array([first_line]))[0] > table.last_time
        )
        rows.incomplete_step = None if is_new_step else table.last_time


def read_parquet(stream: InputStream, rows: RowBuffer) -> None:
    """Parse the Parquet file in `stream` into `rows`."""
    rows.location_unit, first_row = "row", 1
    try:
        # The metadata is at the end of the file, so a gzip file is decompressed into memory.
        source = pa.BufferReader(stream.readall()) if stream.is_compressed else stream.path
        with pyarrow.parquet.ParquetFile(source) as file:
            crop_factor = _MAX_CROP_FACTOR if rows.is_cropped else 1
            rows.check_row_count(file.metadata.num_rows / crop_factor)
            names = file.schema_arrow.names
            rows.schema = build_schema(rows, names, _read_text_cells(file), 1)
            table = _TableConverter(rows)
            columns = {role: names[rows.schema.get_cell_index(role)] for role in table.roles}
            for batch in file.iter_batches(_BATCH_ROWS, columns=sorted({*columns.values()})):
                frame = pd.DataFrame({x: batch[columns[x]].to_pandas() for x in table.roles})
                table.add_frame(frame.set_axis(first_row + np.arange(len(frame))))
                first_row += len(frame)
            table.non_vehicles.add_note()
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{rows.path} is corrupt or truncated: Parquet is readable only once closed. {error}"
        ) from None


def _read_text_cells(file: pyarrow.parquet.ParquetFile) -> list[str]:
    """Return the first row's text cells, and empty strings for its other columns."""
    fields = file.schema_arrow
    names = [field.name for field in fields if field.type in (pa.string(), pa.large_string())]
    batch = next(file.iter_batches(1, columns=names), None) if names else None
    row = batch.to_pylist()[0] if batch else {}
    return [row.get(name) or "" for name in fields.names]


class _TableConverter:
    """Classifies the rows of a table as vehicles, non-vehicles or empty steps, and stores them."""

    def __init__(self, rows: RowBuffer) -> None:
        self._rows, self.non_vehicles = rows, NonVehicleFilter(rows)
        self._recordings: set[str] = set()
        self.last_time, self.is_sorted_by_time = -np.inf, True

    @property
    def roles(self) -> list[str]:
        """The columns that the next frame must have."""
        unused = () if self._rows.is_sampling else SPEED_ROLES
        return [role for role in self._rows.schema.indices if role not in unused]

    def add_frame(self, frame: pd.DataFrame) -> None:
        """Add a frame that has a column for each of `roles`, and is indexed by line number."""
        rows = self._rows
        is_blank = ~(is_filled(frame["id"]) | is_filled(frame["x"]) | is_filled(frame["y"]))
        # A blank row with a time is an empty step. Without one it is an empty line or a comment.
        steps = frame["time"][is_blank].dropna()
        if steps.dtype.kind not in "fiumM":
            steps = steps[steps.astype(str).str.fullmatch(r"\s*\d[\d.,:\sTZ+-]*")]
        rows.add_steps(parse_times(rows, steps, steps.index.to_numpy()))
        if "person" in frame:
            rows.person_rows += int((is_blank & is_filled(frame["person"])).sum())

        frame = frame[~is_blank]
        time = parse_times(rows, frame["time"], frame.index.to_numpy())
        rows.add_steps(time)
        self.is_sorted_by_time &= bool((np.diff(time, prepend=self.last_time) >= 0).all())
        self.last_time = time[-1] if len(time) else self.last_time
        is_excluded = self.non_vehicles.find_rows(frame)
        rows.person_rows += int(is_excluded.sum())

        frame, time = frame[~is_excluded], time[~is_excluded]
        line, has_id = frame.index.to_numpy(), is_filled(frame["id"])
        if not has_id.all():
            raise rows.make_error(line[has_id.argmin()], "the id is empty.")
        x, y = (self._parse_coordinate(frame[role], role, line) for role in ("x", "y"))
        speed = None
        if components := [parse_speeds(frame[role]) for role in SPEED_ROLES if role in frame]:
            speed = np.hypot(*components) if len(components) == 2 else components[0]
        is_kept = rows.add_rows(time, frame["id"], x, y, line, speed, frame.get("id_suffix"))
        if "recording" in frame:
            self._require_one_recording(frame["recording"][is_kept])

    def _parse_coordinate(self, values: pd.Series, role: str, line: NDArray) -> NDArray:
        if (axis := self._rows.schema.get_point_axis(role)) is not None:
            texts = values.astype(str)
            # A cell that is not a WKT point is left unchanged, so that the error quotes it.
            values = texts.str.extract(WKT_POINT).iloc[:, axis].where(lambda x: x.notna(), texts)
        return parse_numbers(self._rows, values, role, line)

    def _require_one_recording(self, values: pd.Series) -> None:
        for line, value in values.dropna().drop_duplicates().items():
            self._recordings.add(str(value).strip().casefold())
            if len(self._recordings) > 1:
                name = self._rows.schema.get_name("recording")
                raise self._rows.make_error(
                    int(str(line)),
                    f"{name} changes to '{value!s:.40}'. Separate recordings do not share a clock "
                    f"or coordinates, so save the rows of one {name} in a separate file.",
                )
