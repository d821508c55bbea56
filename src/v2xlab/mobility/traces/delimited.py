"""Parsing of delimited text into frames that have a column for each role, indexed by line."""

import io
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from v2xlab.mobility.traces.header import WHITESPACE, TextFormat, split_line
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.schema import SPEED_ROLES

_COORDINATE_ROLES = ("time", "x", "y")
_NUMERIC_ROLES = (*_COORDINATE_ROLES, *SPEED_ROLES, "length", "id_suffix")
_TAIL_LINES = 20


def parse_block(
    rows: RowBuffer, text_format: TextFormat, roles: Collection[str], first_line: int, block: str
) -> pd.DataFrame:
    """Parse the lines in `block`, of which the first is `first_line`, with one position each."""
    separator, column_count = text_format.separator, text_format.column_count
    indices = {role: text_format.schema.get_cell_index(role) for role in roles}
    # One spare column detects rows that are too wide.
    dtypes = dict.fromkeys(range(column_count + 1), "S1")
    # Not "category", which would read the ids 1.1 and 1.10 as one number.
    dtypes |= dict.fromkeys(indices.values(), "str")
    dtypes |= {indices[role]: "category" for role in indices.keys() & ("type", "recording")}
    for role in indices.keys() & _NUMERIC_ROLES:
        dtypes.pop(indices[role], None)
    overflow_message = f"the row has more than {column_count} cells."
    if separator == ",":
        overflow_message += " If commas mark decimals, separate the cells with semicolons."
    try:
        frame = pd.read_csv(
            # Without a first row of full width, pandas would read extra cells as an index.
            io.BytesIO((separator.join("0" * (column_count + 1)) + "\n" + block).encode()),
            sep=r"\s+" if separator == WHITESPACE else separator,
            header=None,
            dtype=dtypes,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        # pandas reports "line N" for too many cells, and "row N" for an unterminated quote.
        kind, number = re.findall(r"(line|row) (\d+)|$", str(error))[0]
        if kind == "line":
            raise rows.make_error(first_line + int(number) - 2, overflow_message) from None
        raise rows.make_error(first_line + int(number or 1) - 1, "a quote is not closed.") from None
    frame = frame.set_axis(first_line - 1 + np.arange(len(frame))).iloc[1:]
    if (overflows := frame[column_count].to_numpy() != b"").any():
        raise rows.make_error(first_line + int(overflows.argmax()), overflow_message)
    return frame[list(indices.values())].set_axis(list(indices), axis=1)


def parse_trajectory_block(
    rows: RowBuffer, text_format: TextFormat, roles: Collection[str], first_line: int, block: str
) -> pd.DataFrame:
    """Parse rows whose last columns repeat once for each position of a vehicle."""
    separator, start = text_format.separator, text_format.repeated_index or 0
    group_size = sum(map(bool, text_format.schema.names[start:]))
    texts = block.replace('"', "").split("\n")
    columns: dict[str, list[str]] = {role: [] for role in roles}
    lines: list[int] = []
    for line, text in enumerate(texts, first_line):
        cells = text.replace(f"{separator} ", separator).rstrip(f"{separator} ").split(separator)
        position_count, extra_count = divmod(max(len(cells) - start, 0), group_size)
        if extra_count and line == first_line + len(texts) - 1:
            rows.is_truncated = True
        elif extra_count:
            raise rows.make_error(
                line,
                f"each row contains a whole trajectory in groups of {group_size} cells, but the "
                f"last group has {extra_count}.",
            )
        for role, values in columns.items():
            index = text_format.schema.get_cell_index(role)
            if index >= start:
                values += cells[index::group_size][:position_count]
            else:
                values += cells[index : index + 1] * position_count
        lines += [line] * position_count
    return pd.DataFrame(columns, index=np.array(lines, np.int64), dtype=str)


def is_truncated(last_line: str, text_above: str, text_format: TextFormat) -> bool:
    """Return whether an unterminated last line has fewer cells or decimals than those above."""
    if not re.search(r"\d", last_line) or last_line.lstrip().startswith("#"):
        return False
    indices = [text_format.schema.get_cell_index(role) for role in _COORDINATE_ROLES]
    cells = split_line(last_line, text_format.separator)
    tail_lines = text_above.rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:]
    tail = [split_line(line, text_format.separator) for line in tail_lines]
    tail = [row for row in tail if len(row) > max(indices)]
    if len(cells) < min(map(len, tail), default=0):
        return len(cells) > 1 or bool(re.match(r"[-+\d]", "".join(cells)))
    if len(cells) - 1 == text_format.schema.point_index:
        return ")" not in cells[-1]
    if len(tail) < 5 or len(cells) - 1 not in indices:
        return False
    *expected, actual = (len(re.sub(r"^[^.,]*", "", x[-1])) for x in (*filter(any, tail), cells))
    return len(set(expected)) == 1 and actual < expected[0]
