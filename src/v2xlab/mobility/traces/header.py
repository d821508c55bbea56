"""Detection of a text table's separator and header."""

import csv
import re
from dataclasses import dataclass
from typing import NamedTuple

from v2xlab.mobility.traces.columns import WKT_POINT, build_schema, count_named_roles
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.schema import Schema, normalize_name

WHITESPACE = " "
_SEPARATORS = (";", "\t", ",", "|", WHITESPACE)
_MAX_LINES_ABOVE_HEADER = 100
_MAX_HEADER_CHARACTERS = 30_000
_MAX_COLUMNS = 1000
_NUMBER = re.compile(r"[-+]?[\d.][\d.,:]*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class TextFormat:
    """The structure of a text table."""

    separator: str
    """The cell separator. `WHITESPACE` stands for any run of spaces and tabs."""
    column_count: int
    """The number of cells in a row."""
    first_data_line: int
    """The number of the first line after the header, counted from 1."""
    schema: Schema
    """The roles of the columns."""
    repeated_index: int | None = None
    """The first column of the repeating group, if each row contains a whole trajectory."""


class _Line(NamedTuple):
    number: int
    separator: str
    cells: list[str]


def detect_format(rows: RowBuffer, block: str) -> TextFormat:
    """Detect the format from the first `block` of the file.

    The header is the line that names the most required columns. Title lines may precede it.
    """
    texts = block.split("\n", _MAX_LINES_ABOVE_HEADER)[:_MAX_LINES_ABOVE_HEADER]
    texts = [text[:_MAX_HEADER_CHARACTERS] for text in texts]
    lines = [
        _Line(number, separator, cells)
        for number, text in enumerate(texts, 1)
        for separator in _SEPARATORS
        if 3 <= len(cells := split_line(text.lstrip("#% "), separator)) <= _MAX_COLUMNS
    ]
    if not lines:
        raise rows.make_error(
            1, "the file is not a trace. Expected XML, Parquet, ns-2, or a table of time, id, x, y."
        )
    numeric = [line for line in lines if _count_numbers(line.cells) >= 2]
    data = max(numeric, key=lambda line: min(_count_numbers(line.cells), 3), default=None)
    # A title may also contain numbers, so every line is a candidate for the header.
    header = max(lines, key=lambda line: count_named_roles(line.cells, rows.settings))
    if count_named_roles(header.cells, rows.settings) < 2 and data:
        above = [line for line in lines if _can_be_header(line, data)]
        # A first row with one invalid value is data, and must raise its own error.
        if above and _count_numbers(above[-1].cells) >= 2:
            data, above = above[-1], []
        if not above:
            schema = build_schema(rows, (), data.cells, data.number)
            return TextFormat(data.separator, len(data.cells), data.number, schema)
        header = above[-1]

    number, separator, names = header
    below = (x.cells for x in numeric if x.number > number and x.separator == separator)
    # Any row can identify the WKT column, so that an invalid first value raises its own error.
    cells = max(below, key=lambda row: any(re.match(WKT_POINT, x) for x in row), default=[])
    schema = build_schema(rows, names, cells, number)
    repeated_index = None
    if schema.layout.repeated_from and any(x.count(separator) > len(names) for x in texts):
        repeated_index = list(map(normalize_name, names)).index(schema.layout.repeated_from)
    return TextFormat(separator, len(names), number + 1, schema, repeated_index)


def split_line(line: str, separator: str) -> list[str]:
    """Return the stripped cells of `line`, or an empty list if it is not valid CSV."""
    if separator == WHITESPACE:
        line = " ".join(line.split())
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _can_be_header(line: _Line, data: _Line) -> bool:
    """Allow an unnamed index column, but not a title that is padded with empty cells."""
    return (
        line.number < data.number
        and (line.separator, len(line.cells)) == (data.separator, len(data.cells))
        and 2 * sum(map(bool, line.cells)) > len(line.cells)
    )


def _count_numbers(cells: list[str]) -> int:
    """Count the numbers and clock times. A WKT point counts as two."""
    return sum(1 if _NUMBER.fullmatch(x) else 2 * bool(re.match(WKT_POINT, x)) for x in cells)
