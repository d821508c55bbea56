"""The buffer that every reader fills with numeric rows, in the file's own units."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from v2xlab.config.roads import TraceSettings
from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.layouts import SIMULATOR
from v2xlab.mobility.traces.schema import Schema

MAX_ROWS = 30_000_000
SAMPLE_ROWS = 50_000
"""The plausibility check reads speeds only in this many rows, at the start of the file."""
_SUFFIX_SEPARATOR = "\x1f"


class RowBuffer:
    """The rows that a reader has parsed, and what it has inferred about their file."""

    def __init__(self, path: Path, settings: TraceSettings) -> None:
        self.path, self.settings = path, settings
        self.location_unit = "line"
        """What the locations in error messages count: `line`, or `row` in Parquet."""
        self.id_indices: dict[str, int] = {}
        self.chunks: list[list[NDArray]] = [[] for _ in range(5)]
        """The columns time, vehicle index, x, y and line number, each as a list of chunks."""
        self.steps: list[NDArray] = []
        """The times that occur in the file, with or without vehicles."""
        self.speeds: list[NDArray] = []
        """The speeds of at least the first `SAMPLE_ROWS` rows, or NaN where there are none."""
        self.schema = Schema(SIMULATOR)
        """A table reader replaces this with the schema of its file."""
        self.time_format: Literal["number", "clock", "date"] = "number"
        """`clock` is a time of day without a date, which wraps at midnight."""
        self.dates: set[str] = set()
        """The dates that are not in ISO 8601 format. At most one is allowed."""
        self.has_decimal_commas = self.is_truncated = False
        self.incomplete_step: float | None = None
        """The time of the last step, if truncation may have removed some of its rows."""
        self.person_rows = self._row_count = 0
        self.notes: list[str] = []

    @property
    def is_sampling(self) -> bool:
        """Whether the plausibility check needs the speeds of further rows."""
        return self._row_count < SAMPLE_ROWS

    @property
    def is_cropped(self) -> bool:
        """Whether `trace.window` or `trace.area` selects a part of the file."""
        return not self.settings.window == self.settings.area == "all"

    def make_error(self, line: int, message: str) -> InputError:
        """Return an error that names the file and the line or row."""
        return InputError(f"{self.path}, {self.location_unit} {line}: {message}")

    def check_row_count(self, row_count: float) -> None:
        """Raise `InputError` if `row_count` exceeds `MAX_ROWS`."""
        if row_count > MAX_ROWS:
            raise InputError(
                f"{self.path} has more than {MAX_ROWS:,} positions, which is the limit. Select a "
                "part of it with trace.window or trace.area."
            )

    def add_rows(
        self,
        time: NDArray,
        ids: Any,
        x: NDArray,
        y: NDArray,
        line: NDArray,
        speed: NDArray | None = None,
        id_suffixes: Any = None,
    ) -> NDArray:
        """Store the rows within `trace.window` and `trace.area`, and return their mask.

        Every argument has one element for each row. `id_suffixes` distinguishes vehicles that
        share an id.
        """
        is_kept = self._is_in_window(time)
        if self.settings.area != "all":
            west, south, east, north = self.settings.area
            is_kept &= (west <= x) & (x <= east) & (south <= y) & (y <= north)
        if self.is_sampling:
            self.speeds.append(np.full(is_kept.sum(), np.nan) if speed is None else speed[is_kept])
        self._row_count += int(is_kept.sum())
        self.check_row_count(self._row_count)
        codes, names = _encode_texts(ids, is_kept)
        if id_suffixes is not None:
            suffix_codes, suffixes = _encode_texts(id_suffixes, is_kept)
            codes, keys = pd.factorize(codes.astype(np.int64) << 32 | suffix_codes)
            names = [names[key >> 32] + _SUFFIX_SEPARATOR + suffixes[key % 2**32] for key in keys]
        indices = [self.id_indices.setdefault(name, len(self.id_indices)) for name in names]
        vehicle = np.array(indices, np.int32)[codes]
        columns = (time[is_kept], vehicle, x[is_kept], y[is_kept], line[is_kept])
        for chunks, column in zip(self.chunks, columns, strict=True):
            chunks.append(column)
        return is_kept

    def add_steps(self, time: NDArray) -> None:
        """Record the times within `trace.window` as time steps."""
        self.steps.append(pd.unique(time[self._is_in_window(time)]))

    def list_ids(self) -> list[str]:
        """Return the id of each vehicle index. A suffix appears only on ids that are reused."""
        if "id_suffix" not in self.schema.indices:
            return list(self.id_indices)
        pairs = [name.rsplit(_SUFFIX_SEPARATOR, 1) for name in self.id_indices]
        counts = Counter(name for name, _ in pairs)
        return [f"{name}/{suffix}" if counts[name] > 1 else name for name, suffix in pairs]

    def _is_in_window(self, time: NDArray) -> NDArray:
        if self.settings.window == "all":
            return np.ones(len(time), bool)
        return (self.settings.window[0] <= time) & (time <= self.settings.window[1])


def _encode_texts(values: Any, mask: NDArray) -> tuple[NDArray, list[str]]:
    """Return a code for each value in `mask`, and the text of each code."""
    texts = pa.chunked_array([pa.array(values)]).cast(pa.string()).combine_chunks()
    encoded = texts.filter(mask).fill_null("").dictionary_encode()
    return encoded.indices.to_numpy(), [text.strip() for text in encoded.dictionary.to_pylist()]
