"""Unwrapping of clock times without a date in a trace that passes midnight."""

import numpy as np
from numpy.typing import NDArray

from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.rows import RowBuffer

_DAY_S = 86_400
_MAX_GAP_AT_MIDNIGHT_S = 3 * 3600
_MIN_SORTED_FRACTION = 0.9


def unwrap_midnight(rows: RowBuffer, time_s: NDArray, steps_s: NDArray, vehicle: NDArray) -> None:
    """Add a day, in place, to the times after midnight. `steps_s` remains sorted."""
    if not _DAY_S / 2 < steps_s[-1] - steps_s[0] < _DAY_S or steps_s[-1] >= _DAY_S:
        return
    gaps_s = np.diff(steps_s)
    if gaps_s.max() > _DAY_S / 2 and _DAY_S - gaps_s.sum() <= _MAX_GAP_AT_MIDNIGHT_S:
        start_s = steps_s[gaps_s.argmax() + 1]
        for values_s in (time_s, steps_s):
            values_s[values_s < start_s] += _DAY_S
        steps_s.sort()
        rows.notes.append("The clock times have no date, and are read as passing midnight.")
        return
    order = np.argsort(vehicle, kind="stable")
    changes_s = np.diff(time_s[order])[np.diff(vehicle[order]) == 0]
    if (changes_s < -_DAY_S / 2).any() and (changes_s >= 0).mean() >= _MIN_SORTED_FRACTION:
        raise InputError(
            f"The clock times of {rows.path} pass midnight, and the day of each row is "
            "ambiguous. Write them with their dates, as in 2024-02-01 23:59:30."
        )
