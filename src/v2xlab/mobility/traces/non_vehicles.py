"""Detection of the rows of pedestrians and other non-vehicles in a table."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.layouts import SIMULATOR
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.schema import normalize_name
from v2xlab.mobility.traces.values import parse_numbers

_MAX_LISTED_TYPES = 8


def is_filled(column: pd.Series) -> NDArray:
    """Return whether each cell is neither missing nor empty."""
    return (column.notna() & (column != "")).to_numpy()


class NonVehicleFilter:
    """Identifies non-vehicles by the type, length, lane and edge columns of a table."""

    def __init__(self, rows: RowBuffer) -> None:
        self._rows, self._has_lanes = rows, False
        self._excluded_types: set[str] = set()
        self._check_sumo_columns()

    def find_rows(self, frame: pd.DataFrame) -> NDArray:
        """Return the mask of the non-vehicle rows. The columns of `frame` are named by role."""
        layout, is_excluded = self._rows.schema.layout, np.zeros(len(frame), bool)
        if "type" in frame:
            codes, types = pd.factorize(frame["type"], use_na_sentinel=False)
            names = [str(name).strip() for name in types]
            matches = {name for name in names if re.search(layout.excluded_types, name.lower())}
            self._excluded_types |= matches
            is_excluded |= np.array([name in matches for name in names], bool)[codes]
        if "length" in frame:
            length = parse_numbers(self._rows, frame["length"], "length", frame.index.to_numpy())
            is_excluded |= length == 0
        # SUMO gives a vehicle a lane and a person an edge. Its mesoscopic model has no lanes.
        if "lane" in frame and ("edge" in frame or layout is SIMULATOR):
            is_on_lane = is_filled(frame["lane"])
            self._has_lanes |= bool(is_on_lane.any())
            is_on_edge = is_filled(frame["edge"]) if "edge" in frame else True
            is_excluded |= self._has_lanes & ~is_on_lane & is_on_edge
        return is_excluded

    def add_note(self) -> None:
        """Add a note that lists the excluded types."""
        if self._excluded_types and self._rows.schema.layout is not SIMULATOR:
            types = ", ".join(sorted(self._excluded_types)[:_MAX_LISTED_TYPES])
            self._rows.notes.append(f"These types are not vehicles, and are excluded: {types}.")

    def _check_sumo_columns(self) -> None:
        schema = self._rows.schema
        if schema.layout is not SIMULATOR or schema.indices.keys() & {"type", "lane", "person"}:
            return
        statement = (
            "persons cannot be told apart from vehicles without a type or lane column. Add both "
            "to --fcd-output.attributes, or record XML."
        )
        if normalize_name(schema.get_name("id")).startswith("person"):
            raise InputError(f"{self._rows.path} contains pedestrians, and {statement}")
        self._rows.notes.append(f"Any pedestrians in the trace count as vehicles: {statement}")
