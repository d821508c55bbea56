"""The reader for SUMO's floating-car data (FCD) and its other XML outputs with positions."""

from typing import Any

import numpy as np

from v2xlab.mobility.traces.input_stream import InputStream
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.values import parse_numbers, parse_speeds, parse_times
from v2xlab.mobility.traces.xml_stream import XmlStream

# By root element: the element of a time step, its time attribute, and SUMO's option.
_OUTPUTS = {
    "fcd-export": ("timestep", "time", "--fcd-output"),
    "emission-export": ("timestep", "time", "--emission-output"),
    "full-export": ("data", "timestep", "--full-output"),
}


def read_fcd(stream: InputStream, rows: RowBuffer) -> None:
    """Parse the XML in `stream` into `rows`."""
    xml = XmlStream(stream)
    parser, is_sampling = xml.parser, True
    step_tag = time_attribute = option = ""
    # The handler runs millions of times, so it appends to flat lists.
    vehicles: list[Any] = []  # The id, x, y and line number of each vehicle element.
    steps: list[Any] = []  # The time, line number and first row index of each time step.
    speeds: list[str | None] = []
    add_row = vehicles.extend

    def on_root(name: str, _: dict[str, str]) -> None:
        nonlocal step_tag, time_attribute, option
        if name not in _OUTPUTS:
            raise xml.make_error(
                f"the root element is <{name:.40}>, not <fcd-export>, so the file has no recorded "
                "positions. Write them with sumo --fcd-output."
            )
        step_tag, time_attribute, option = _OUTPUTS[name]
        parser.StartElementHandler = on_element

    def on_element(name: str, fields: dict[str, str]) -> None:
        if name == "vehicle":
            try:
                add_row((fields["id"], fields["x"], fields["y"], parser.CurrentLineNumber))
            except KeyError as error:
                raise xml.make_error(
                    f"the attribute {error} is missing. Record the trace with x and y in "
                    f"{option}.attributes."
                ) from None
            if is_sampling:
                speeds.append(fields.get("speed"))
        elif name == step_tag:
            steps.extend((fields[time_attribute], parser.CurrentLineNumber, len(vehicles) // 4))
        elif name == "person":
            rows.person_rows += 1

    open_step_count, step_times = 0, np.array([np.nan])
    for closed_names in xml.parse_blocks(on_root):
        open_step_count += len(steps) // 3 - closed_names.count(step_tag)
        # The last step of the previous block may continue in this block.
        step_times = np.append(step_times[-1], parse_times(rows, steps[::3], np.array(steps[1::3])))
        rows.add_steps(step_times[1:])
        line = np.array(vehicles[3::4], np.int64)
        time = np.repeat(step_times, np.diff([0, *steps[2::3], len(line)]))
        if len(line) and np.isnan(time[0]):
            raise rows.make_error(line[0], f"the <vehicle> is not inside a <{step_tag}>.")
        x = parse_numbers(rows, vehicles[1::4], "x", line)
        y = parse_numbers(rows, vehicles[2::4], "y", line)
        rows.add_rows(time, vehicles[::4], x, y, line, parse_speeds(speeds) if speeds else None)
        is_sampling = rows.is_sampling
        for values in (vehicles, steps, speeds):
            values.clear()
    rows.is_truncated = xml.is_truncated
    if open_step_count:
        rows.incomplete_step = step_times[-1]
