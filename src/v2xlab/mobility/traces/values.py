"""Conversion of a column's values to numbers and times. `line` is each value's line number."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from v2xlab.mobility.traces.rows import RowBuffer

Values = pd.Series | Sequence[str | None]

_GROUPED_NUMBER = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"
_CLOCK_TIME = re.compile(
    r"^(?:(?P<date>\S+[-./]\S+?),?\s+)?(?:(?P<days>\d+):)?(?P<hours>\d+):(?P<minutes>\d\d?):"
    r"(?P<seconds>\d\d?(?:[.,]\d*)?)\s*(?P<meridiem>[AaPp][Mm])?$"
)


def parse_speeds(values: Values) -> NDArray:
    """Return floats. Speeds serve only for validation, so an invalid value gives NaN."""
    if (result := _try_cast(values)) is None:
        texts = pd.Series(values, dtype=str).str.replace(",", ".")
        result = pd.to_numeric(texts, errors="coerce").to_numpy(float)
    return result


def parse_numbers(rows: RowBuffer, values: Values, name: str, line: NDArray) -> NDArray:
    """Return finite floats, or raise an `InputError` that names the column `name` and the line."""
    if isinstance(values, pd.Series) and values.dtype.kind == "b":
        values = values.astype(str)
    if (result := _try_cast(values)) is None:
        texts = _normalize_numbers(rows, pd.Series(values, dtype=str).str.strip(), name, line)
        if (result := _try_cast(texts)) is None:  # pandas is slower, but locates the bad value.
            result = pd.to_numeric(texts, errors="coerce").to_numpy(float)
    return _require_finite(rows, result, values, f"{name} is {{}}, not a number.", line)


def parse_times(rows: RowBuffer, values: Values, line: NDArray) -> NDArray:
    """Return numbers in the file's unit, or clock times and dates in seconds.

    This also sets `rows.time_format`.
    """
    if not len(values):
        return np.zeros(0)
    series = pd.Series(values)
    if series.dtype.kind == "m":
        result, rows.time_format = series.dt.total_seconds().to_numpy(), "date"
    elif series.dtype.kind == "M" or re.match(r"\s*\d{4}-\d\d-\d\d[T ]", str(series.iloc[0])):
        timestamps = pd.to_datetime(series, format="ISO8601", utc=True, errors="coerce")
        result = (timestamps - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
        rows.time_format = "date"
    elif ":" in str(series.iloc[0]):
        result = _parse_clock_times(rows, series.astype(str).str.strip(), line)
        rows.time_format = "date" if rows.dates else "clock"
    else:
        return parse_numbers(rows, values, "the time", line)
    message = "the time is {}, not a valid time. Write a number, 08:30:00 or 2024-02-01 08:30:00."
    return _require_finite(rows, result, values, message, line)


def _try_cast(values: Values) -> NDArray | None:
    try:
        return pa.array(values).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowException, OverflowError):
        return None


def _normalize_numbers(rows: RowBuffer, texts: pd.Series, name: str, line: NDArray) -> pd.Series:
    """Rewrite decimal commas, thousands separators and the Unicode minus sign."""
    texts = texts.str.replace("\N{MINUS SIGN}", "-")
    has_comma = texts.str.contains(",", regex=False, na=False).to_numpy()
    if not has_comma.any():
        return texts
    if (with_comma := texts[has_comma]).str.fullmatch(_GROUPED_NUMBER).all():
        if with_comma.str.contains(r",.*[,.]").any():
            return texts.str.replace(",", "")
        if not rows.has_decimal_commas:
            raise rows.make_error(
                line[has_comma.argmax()],
                f"{name} is '{with_comma.iloc[0]}', whose comma may mark decimals or thousands. "
                "Save the numbers with a decimal point and no thousands separator.",
            )
    if (is_ambiguous := texts.str.fullmatch(r".*\.\d{3}")).any():
        raise rows.make_error(
            line[is_ambiguous.to_numpy().argmax()],
            f"{name} is '{texts[is_ambiguous].iloc[0]}' in a column with decimal commas, so its "
            "point may mark thousands. Save the numbers with no thousands separator.",
        )
    return texts.str.replace(",", ".")


def _parse_clock_times(rows: RowBuffer, texts: pd.Series, line: NDArray) -> NDArray:
    codes, unique_texts = pd.factorize(texts, use_na_sentinel=False)
    parts = pd.Series(unique_texts).str.extract(_CLOCK_TIME)
    # The order of day and month is ambiguous, which matters only if the date changes.
    rows.dates.update(parts["date"].dropna())
    if len(rows.dates) > 1:
        raise rows.make_error(
            line[np.isin(codes, np.flatnonzero(parts["date"] == max(rows.dates))).argmax()],
            f"the order of day and month in the dates {' and '.join(sorted(rows.dates)[:2])} is "
            "ambiguous. Write them as 2024-02-01.",
        )
    hours, meridiem = parts["hours"].astype(float), parts["meridiem"].str.lower()
    hours = hours.where(meridiem.isna(), hours % 12 + 12 * (meridiem == "pm"))
    hours += 24 * parts["days"].astype(float).fillna(0)
    seconds = parts["seconds"].str.replace(",", ".").astype(float)
    return (3600 * hours + 60 * parts["minutes"].astype(float) + seconds).to_numpy()[codes]


def _require_finite(
    rows: RowBuffer, result: NDArray, values: Values, template: str, line: NDArray
) -> NDArray:
    if (is_finite := np.isfinite(result)).all():
        return result
    value = pd.Series(values).iloc[index := int(is_finite.argmin())]
    quoted = "empty" if pd.isna(value) else f"'{value!s:.40}'"
    raise rows.make_error(line[index], template.format(quoted))
