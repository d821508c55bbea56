"""Restore the scenarios of stored runs, from the current format or an earlier one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from v2xlab.config.loading import MAX_FILE_BYTES, Values, find_nearest_preset
from v2xlab.config.radios import V2I_LOSS_MODELS
from v2xlab.config.scenario import Scenario
from v2xlab.config.section import flatten_table, validate_section
from v2xlab.core.errors import InputError
from v2xlab.core.files import parse_toml, read_text

_NOISE_TARGET, _V2I_LOSS = "feedback.input_noise_on", "v2i_channel.loss_at_1km_db"


def restore_scenario(values: Values) -> Scenario:
    """Return the scenario that a run was trained on. No value is inferred or rejected as unused."""
    if _NOISE_TARGET not in values:
        values = _migrate_to_format_6(values)
    return validate_section(Scenario, values)


def read_stored_scenario(path: Path) -> Scenario:
    """Return the scenario that a comparison stored as TOML."""
    return restore_scenario(flatten_table(parse_toml(read_text(path, MAX_FILE_BYTES), str(path))))


def _migrate_to_format_6(values: Values) -> Values:
    """Keep the run's behaviour and, where that allows, take the values that its preset has now."""
    preset = find_nearest_preset(values)
    has_noise = values.get("feedback.input_noise_db", "off") != "off"
    migrated = values | {_NOISE_TARGET: "features" if has_noise else preset[_NOISE_TARGET]}
    if model := V2I_LOSS_MODELS.get(preset[_V2I_LOSS]):
        stored = values.get(_V2I_LOSS), values.get("spectrum.carrier_ghz")
        if stored == (model.loss_at_1km_db, model.carrier_ghz):
            migrated[_V2I_LOSS] = preset[_V2I_LOSS]
    return migrated


def require_same_settings(
    directory: Path, stored: Mapping[str, Any], requested: Mapping[str, Any]
) -> None:
    """Raise `InputError` unless the run in `directory` can resume with the `requested` settings.

    Only the scenario's name and description may differ from those in `stored`.
    """
    stored, requested = flatten_table(stored), flatten_table(requested)
    for key in stored | requested:
        name, expected, actual = key.removeprefix("scenario."), stored.get(key), requested.get(key)
        if actual != expected and name not in ("name", "description"):
            raise InputError(
                f"Cannot resume {directory}: it has {name} = {expected!r}, not {actual!r}. "
                "Use the same settings, or choose another --out."
            )
