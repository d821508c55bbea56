"""The reader for ns-2 mobility scripts.

In ns-2, `setdest` starts a movement towards a destination. SUMO's exporter writes the same command
for the current position of a vehicle. Its files are recognised by a constant time step, and by a
first `setdest` of each node that equals the node's initial position.
"""

import math
import re

import numpy as np
import pandas as pd

from v2xlab.mobility.traces.input_stream import InputStream
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.values import parse_numbers

_COMMAND = re.compile(
    r'\s*(?:\$ns_?\s+at\s+(\S+)\s+")?\s*\$node_\(([^\s()]+)\)\s+'
    r'(?:set\s+([XYZ])_\s+([^\s";]+)|setdest\s+(\S+)\s+(\S+)\s+([^\s"]+))(?(1)\s*")'
)
_SAMPLE_INTERVAL_S = 5.0
_JUMP_DURATION_S = 0.001


def read_ns2(stream: InputStream, rows: RowBuffer) -> None:
    """Parse the Tcl commands in `stream` into `rows`."""
    chunks = []
    for first_line, block in stream.iter_blocks():
        chunks.append(_parse_commands(rows, first_line, block))
        rows.check_row_count(sum(map(len, chunks)))
    commands = pd.concat(chunks, ignore_index=True).sort_values("time", kind="stable")
    rows.is_truncated |= stream.is_truncated
    positions = commands[commands["speed"].notna()]
    if not (len(positions) and _is_sumo_export(commands, positions)):
        positions = _simulate_commands(rows, commands)
    elif rows.is_truncated:
        rows.incomplete_step = positions["time"].max()
    time, x, y, line = (positions[name].to_numpy() for name in ("time", "x", "y", "line"))
    rows.add_steps(time)
    rows.add_rows(time, positions["node"], x, y, line)


def _is_sumo_export(commands: pd.DataFrame, destinations: pd.DataFrame) -> bool:
    initial = commands[commands["time"] < 0].groupby("node")[["x", "y"]].last()
    first = destinations.groupby("node")[["x", "y"]].first()
    steps_s = destinations.groupby("node")["time"].diff().dropna()
    is_regular = steps_s.empty or np.isclose(steps_s, steps_s.median()).mean() > 0.9
    return is_regular and initial.reindex(first.index).fillna(first).equals(first)


def _parse_commands(rows: RowBuffer, first_line: int, block: str) -> pd.DataFrame:
    """Return one row for each command. An initial position has the time -1."""
    records, texts = [], block.split("\n")
    for line, text in enumerate(texts, first_line):
        if match := _COMMAND.match(text):
            time, node, axis, value, x, y, speed = match.groups()
            if axis != "Z":
                x, y = (value if axis == "X" else x), (value if axis == "Y" else y)
                records.append((line, node, time or "-1", x, y, speed))
        elif line == first_line + len(texts) - 1 and text.lstrip().startswith("$"):
            rows.is_truncated = True
        elif "$node_(" in text and not text.lstrip().startswith("#"):
            raise rows.make_error(line, "expected 'set X_', 'set Y_' or 'setdest x y speed'.")
    table = pd.DataFrame(records, columns=["line", "node", "time", "x", "y", "speed"])
    for name in ("time", "x", "y", "speed"):
        valid, numbers = table[table[name].notna()], np.full(len(table), np.nan)
        numbers[valid.index] = parse_numbers(rows, valid[name], name, valid["line"].to_numpy())
        table[name] = numbers
    return table


def _simulate_commands(rows: RowBuffer, commands: pd.DataFrame) -> pd.DataFrame:
    """Return the positions under ns-2 semantics. Every node exists from 0 to the last command."""
    end_s, tracks, row_count = commands["time"].max(), [], 0
    for node, node_commands in commands.groupby("node", sort=False):
        values = node_commands[["time", "x", "y", "speed", "line"]].values
        line = node_commands["line"].iloc[-1]
        waypoints = _compute_waypoints(rows, node, [*values, (end_s, np.nan, np.nan, 0.0, line)])
        row_count += len(waypoints) + end_s / _SAMPLE_INTERVAL_S
        rows.check_row_count(row_count)
        # Intermediate samples prevent a long movement or stop from counting as an absence.
        waypoint_times = sorted(waypoints)
        time = np.unique(np.round([*waypoint_times, *np.arange(0, end_s, _SAMPLE_INTERVAL_S)], 3))
        position = np.interp(time, waypoint_times, [waypoints[t] for t in waypoint_times])
        columns = {"time": time, "x": position.real, "y": position.imag, "node": node, "line": line}
        tracks.append(pd.DataFrame(columns))
    return pd.concat(tracks) if tracks else commands


def _compute_waypoints(rows: RowBuffer, node: object, commands: list) -> dict[float, complex]:
    """Return a node's positions x + iy by time, from its commands (time, x, y, speed, line)."""
    previous_s, position, destination, speed = 0.0, complex(math.nan, math.nan), 0j, 0.0
    waypoints: dict[float, complex] = {}
    for time_s, x, y, new_speed, line in commands:
        time_s, is_jump = max(time_s, 0.0), math.isnan(new_speed)
        if speed > 0 and (travel_s := abs(destination - position) / speed) > 0:
            fraction = min((time_s - previous_s) / travel_s, 1.0)
            position += fraction * (destination - position)
            waypoints[previous_s + fraction * travel_s] = position
        if is_jump:
            if time_s > previous_s:
                waypoints = {t: z for t, z in waypoints.items() if t < time_s - _JUMP_DURATION_S}
                waypoints[time_s - _JUMP_DURATION_S] = position
            x, y = position.real if math.isnan(x) else x, position.imag if math.isnan(y) else y
            position = complex(x, y)
        elif math.isnan(abs(position)):
            raise rows.make_error(int(line), f"node {node} moves before X_ and Y_ are set.")
        previous_s, destination, speed = time_s, complex(x, y), 0.0 if is_jump else new_speed
        waypoints[time_s] = position
    return waypoints
