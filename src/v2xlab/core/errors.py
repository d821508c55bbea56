"""User-facing exceptions, and helpers that format their messages."""

import errno
import traceback
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """An argument, a setting or an input file is invalid. The message names the cause."""


class UnregisteredPluginError(InputError):
    """A name is unknown, possibly because the module of its plugin has not been imported."""


class TrainingDiverged(RuntimeError):
    """The training loss or the weights became NaN or infinite."""


class SchedulerLostError(ConnectionError):
    """The connection to the cluster scheduler is lost, so no further job can run."""


def is_out_of_space(error: Exception) -> bool:
    """Return whether `error` reports a full disk, an exceeded quota or a file size limit."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe_error(error: Exception) -> str:
    """Return the message of `error`, with its type and source location unless it is user-facing."""
    if isinstance(error, InputError | TrainingDiverged):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    location = "".join(f" ({Path(x.filename).name}, line {x.lineno})" for x in frames)
    return f"{type(error).__name__}: {error}{location}"


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest `known` name, or lists all if none is close."""
    names = list(known)
    nearest = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {list_names(names, 30)}."


def list_names(names: Sequence[str], max_count: int = 8) -> str:
    """Return the first `max_count` names, separated by commas, and the count of the others."""
    other_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {other_count} more" if other_count > 0 else "")


def require_range(name: str, value: int, low: int, high: int) -> None:
    """Raise `InputError` unless the parameter `name` is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise InputError(f"{name} must be an integer from {low} to {high:,}; got {value!r}.")
