"""Assignment of a table's columns to their roles."""

import re
from collections.abc import Sequence

from v2xlab.config.roads import TraceSettings
from v2xlab.mobility.traces.layouts import COLUMN_NAMES, GENERIC, SIMULATOR, find_layout
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.schema import Schema, normalize_name, parse_name

REQUIRED_ROLES = ("time", "id", "x", "y")
WKT_POINT = (
    r"(?i)^\s*(?:SRID=\d+;)?POINT\s*Z?M?\s*\(\s*(?P<first>[^\s()]+)\s+(?P<second>[^\s()]+)[^()]*\)"
)
_CLOCK_TIME = re.compile(r"(\S+[-./]\S+[ T])?\d\d?:\d\d:\d\d([^:]+(:\d\d)?)?")
_GEOGRAPHIC_SUFFIXES = {"x": "longitude", "y": "latitude"}
# The leading columns and the column counts of the NGSIM text files, which have no header.
_NGSIM_HEADER = (
    "Vehicle_ID Frame_ID Total_Frames Global_Time Local_X Local_Y Global_X Global_Y "
    "v_Length v_Width v_Class v_Vel"
)
_NGSIM_COLUMN_COUNTS = (18, 24, 25)


def build_schema(rows: RowBuffer, header: Sequence[str], cells: Sequence[str], line: int) -> Schema:
    """Assign the roles by the settings, the column names, the layout or the default order.

    Args:
        rows: The buffer, for its settings and notes.
        header: The column names. It is empty if the table has no header.
        cells: A data row.
        line: The line number for error messages.
    """
    is_ngsim = not header and _is_ngsim_row(cells)
    names = list(header or [""] * len(cells))
    if is_ngsim:
        names[: len(_NGSIM_HEADER.split())] = _NGSIM_HEADER.split()
    points = (index for index, cell in enumerate(cells[: len(names)]) if re.match(WKT_POINT, cell))
    if (point_index := next(points, None)) is not None:
        name = names[point_index]
        names[point_index : point_index + 1] = [f"{name}[1]", f"{name}[2]"]

    is_order_assumed = not header and not is_ngsim
    normalized_names = list(map(normalize_name, names))
    layout = GENERIC if is_order_assumed else find_layout(normalized_names)
    defaults = _infer_order(cells, len(names)) if is_order_assumed else {}
    if point_index is not None:
        defaults |= {"x": point_index, "y": point_index + 1}
    defaults = {role: x for role, x in defaults.items() if is_automatic(rows.settings, role)}
    indices = defaults | {
        role: index
        for role in COLUMN_NAMES
        if (index := _find_column(names, role, rows.settings)) is not None
    }
    for role, name in layout.columns.items():
        if name in normalized_names:
            indices[role] = normalized_names.index(name)
    if not header:
        _add_order_note(rows, indices)
    _validate_roles(rows, Schema(layout, tuple(names), indices), line)
    indices = _drop_unusable_roles(indices, normalized_names)
    return Schema(layout, tuple(names), indices, point_index, is_order_assumed)


def count_named_roles(names: Sequence[str], settings: TraceSettings) -> int:
    """Count the required roles that `names` provide by name."""
    return sum(
        isinstance(getattr(settings, f"{role}_column"), str)
        and _find_column(names, role, settings) is not None
        for role in REQUIRED_ROLES
    )


def is_automatic(settings: TraceSettings, *roles: str) -> bool:
    """Return whether the settings select no column for any of `roles`."""
    return all(getattr(settings, f"{role}_column", "auto") == "auto" for role in roles)


def _find_column(names: Sequence[str], role: str, settings: TraceSettings) -> int | None:
    setting = getattr(settings, f"{role}_column", "auto")
    if isinstance(setting, int):
        return setting - 1 if setting <= len(names) else None
    parsed = [parse_name(name, role) for name in names]
    if setting != "auto":
        expected = parse_name(setting, role)
        return parsed.index(expected) if expected in parsed else None
    stems = [stem for stem, _ in parsed]
    matches = [stems.index(name) for name in COLUMN_NAMES[role].split() if name in stems]
    if not matches and (suffix := _GEOGRAPHIC_SUFFIXES.get(role)):
        matches = [index for index, stem in enumerate(stems) if stem.endswith(suffix)]
        # With pickup_longitude and dropoff_longitude, neither is the position.
        return matches[0] if len(matches) == 1 else None
    return matches[0] if matches else None


def _is_ngsim_row(cells: Sequence[str]) -> bool:
    return len(cells) in _NGSIM_COLUMN_COUNTS and bool(re.fullmatch(r"1\d{9}(\d{3})?", cells[3]))


def _infer_order(cells: Sequence[str], column_count: int) -> dict[str, int]:
    """Return the order time, id, x, y. A date or clock time in any of them is the time column."""
    leading = cells[: len(REQUIRED_ROLES)]
    time_index = next((x for x, cell in enumerate(leading) if _CLOCK_TIME.fullmatch(cell)), 0)
    others = [index for index in range(column_count) if index != time_index]
    return dict(zip(REQUIRED_ROLES, [time_index, *others], strict=False))


def _add_order_note(rows: RowBuffer, indices: dict[str, int]) -> None:
    roles = [x for x in REQUIRED_ROLES if x in indices and is_automatic(rows.settings, x)]
    if roles:
        order = ", ".join(f"{role} in column {indices[role] + 1}" for role in roles)
        settings = ", ".join(f"trace.{role}_column" for role in roles)
        rows.notes.append(
            f"The trace has no header; assumed: {order}. To change that, set {settings}."
        )


def _validate_roles(rows: RowBuffer, schema: Schema, line: int) -> None:
    for role in REQUIRED_ROLES:
        setting = getattr(rows.settings, f"{role}_column")
        if role not in schema.indices:
            names = ", ".join(filter(None, schema.names)) or f"its {len(schema.names)} columns"
            hint = f"Set trace.{role}_column."
            if schema.layout is SIMULATOR and setting == "auto" and role in ("x", "y"):
                hint = "Record the trace with x and y in --fcd-output.attributes."
            column = f"for {role}" if setting == "auto" else repr(setting)
            raise rows.make_error(line, f"there is no column {column} among {names:.300}. {hint}")
        name = schema.get_name(role)
        parsed = [parse_name(other, role) for other in schema.names]
        if isinstance(setting, str) and name and parsed.count(parse_name(name, role)) > 1:
            raise rows.make_error(
                line,
                f"two columns are named {name:.40}. Set trace.{role}_column to a column number.",
            )
    if len({schema.indices[role] for role in REQUIRED_ROLES}) < len(REQUIRED_ROLES):
        raise rows.make_error(line, "time, id, x and y require four different columns.")


def _drop_unusable_roles(indices: dict[str, int], names: Sequence[str]) -> dict[str, int]:
    required = {role: indices[role] for role in REQUIRED_ROLES}
    # xml2csv.py gives persons their own columns, which do not describe the rows of vehicles.
    has_shared_columns = names[indices["id"]].startswith("person")
    optional = {
        role: index
        for role, index in indices.items()
        if index not in required.values()
        and (role == "person" or has_shared_columns or not names[index].startswith("person"))
    }
    has_vector = {"velocity_x", "velocity_y"} <= optional.keys()
    unused = ("speed",) if has_vector else ("velocity_x", "velocity_y")
    return required | {role: index for role, index in optional.items() if role not in unused}
