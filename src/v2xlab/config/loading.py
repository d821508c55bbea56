"""Load scenarios from presets, TOML files and overrides, and write them as TOML."""

import functools
import os
import textwrap
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, overload

import tomlkit

from v2xlab.config.applicability import require_used_settings
from v2xlab.config.scenario import Scenario
from v2xlab.config.section import Section, flatten_table, normalise_value, validate_section
from v2xlab.config.task import REWARD_WEIGHTS
from v2xlab.core.errors import InputError, suggest_name
from v2xlab.core.files import parse_toml, read_text

ScenarioSource = str | Path | Scenario
Overrides = Mapping[str, Any] | None
Values = dict[str, Any]
"""Settings by dotted key."""

DEFAULT_SCENARIO = "urban"
MAX_FILE_BYTES = 1_000_000
_TRACE, _STATION, _REWARD = "mobility.trace", "base_station.position_m", "reward.name"
_WEIGHT_KEYS = [f"reward.{name}" for name in REWARD_WEIGHTS["amarl"]]
_DEPENDENT_KEYS = {_REWARD: _WEIGHT_KEYS, _TRACE: [_STATION]}
"""For each key, the inherited values that its change invalidates: a reward's weights do not apply
to another reward, nor a position to another map. They revert to the defaults of `Scenario`."""
_COMMENT_WIDTH = 98
PATH_KEYS = (_TRACE, "trace.buildings")
PRESETS = {
    entry.name.removesuffix(".toml"): entry
    for entry in sorted((files(__package__) / "presets").iterdir(), key=lambda entry: entry.name)
}


class _Layers(NamedTuple):
    """A scenario's values, split by origin."""

    inherited: Values
    """The values of the base preset."""
    own: Values
    """The values that the user set."""
    baseline: Values
    """A value that differs from this one counts as changed."""


def load_scenario(
    source: ScenarioSource = DEFAULT_SCENARIO, overrides: Overrides = None
) -> Scenario:
    """Load and validate a scenario.

    Args:
        source: The name of a preset, the path of a TOML file, or a `Scenario`. Relative paths
            inside a file start from that file's directory.
        overrides: Values that replace those of `source`, by dotted key or as nested tables, such as
            `{"links.count": 16}`. Relative paths start from the working directory.

    Returns:
        The scenario, with absolute paths.

    Raises:
        InputError: A key is unknown, a value is invalid, or a changed value cannot affect the
            scenario.
    """
    scenario, changed_keys = resolve_scenario(source, overrides)
    require_used_settings(scenario, changed_keys)
    return scenario


def resolve_scenario(
    source: ScenarioSource, overrides: Overrides, directory: Path = Path()
) -> tuple[Scenario, list[str]]:
    """Return the scenario and the keys that the user changed, without checking their effect.

    Relative paths in `overrides` start from `directory`.
    """
    layers = _read_layers(source)
    changes = layers.own | _resolve_paths(flatten_table(overrides or {}), directory)
    scenario = validate_section(Scenario, _overlay(layers.inherited, changes))
    values = _list_values(scenario)
    return scenario, [key for key in changes if values.get(key) != layers.baseline.get(key)]


def find_nearest_preset(values: Values) -> Values:
    """Return all settings of the preset that agrees with the most entries of `values`."""
    presets = map(_list_preset_values, dict.fromkeys((DEFAULT_SCENARIO, *PRESETS)))
    return max(presets, key=lambda preset: len(_find_equal_keys(values, preset)))


@overload
def scenarios() -> dict[str, str]: ...
@overload
def scenarios(name: ScenarioSource, overrides: Overrides = None) -> str: ...
def scenarios(
    name: ScenarioSource | None = None, overrides: Overrides = None
) -> dict[str, str] | str:
    """List the presets, or format one scenario as TOML.

    Args:
        name: A preset's name, a TOML file or a `Scenario`. None lists the presets.
        overrides: Values that replace those of `name`, as in `load_scenario`.

    Returns:
        Each preset's description by name, or all settings of the scenario as commented TOML.
    """
    if name is None:
        return {preset: load_scenario(preset).description for preset in PRESETS}
    return format_toml(load_scenario(name, overrides))


def format_toml(scenario: Scenario) -> str:
    """Return all settings as TOML that loads to the same scenario, each with its description."""
    values = _list_values(scenario)
    if values[_TRACE] and values[_STATION] == find_nearest_preset(values)[_STATION]:
        values[_STATION] = [values[_STATION]]  # Otherwise it would read back as the preset's.
    return tomlkit.dumps(_fill_table(tomlkit.document(), scenario, values))


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. A value that is not valid TOML is taken as a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"'{text}' is not KEY=VALUE, as in links.count=8.")
    if key in PATH_KEYS and not value.startswith(("'", '"')):
        return key, value  # A file name such as 2024 must not become a number.
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return key, value


def _read_layers(source: ScenarioSource) -> _Layers:
    if isinstance(source, Scenario):
        # Its values were validated when it was created, or belong to a stored run.
        values = _list_values(source)
        own_keys = [_STATION] if values[_TRACE] else []
        return _split_listing(values, own_keys)._replace(baseline=values)
    if isinstance(source, str) and source in PRESETS:
        return _Layers(_read_preset(source), {}, _list_preset_values(source))
    if not os.path.isfile(source):  # noqa: PTH113 (it does not raise on a name that is too long)
        hint = suggest_name(str(source), PRESETS)
        raise InputError(f"The scenario '{source}' is neither a preset nor a file. {hint}")
    path = Path(source)
    base, values = _parse_scenario_text(read_text(path, MAX_FILE_BYTES), path.stem, str(path))
    values = _resolve_paths(values, path.parent)
    if base:
        return _Layers(_read_preset(base), values, _list_preset_values(base))
    if "mobility.blocks" in values:  # A full listing, as `v2xlab scenarios` prints it.
        return _split_listing(values, [])
    return _Layers({}, values, _list_preset_values(DEFAULT_SCENARIO))


def _split_listing(values: Values, own_keys: list[str]) -> _Layers:
    """Split a list of all settings into its preset's values and the changes to them."""
    preset = find_nearest_preset(_list_preset_values(DEFAULT_SCENARIO) | values)
    inherited_keys = _find_equal_keys(values, preset) - set(own_keys)
    if _REWARD not in inherited_keys:
        inherited_keys -= set(_WEIGHT_KEYS)
    inherited = {key: value for key, value in values.items() if key in inherited_keys}
    own = {key: value for key, value in values.items() if key not in inherited_keys}
    return _Layers(inherited, own, preset)


def _find_equal_keys(values: Values, preset: Values) -> set[str]:
    return {key for key, x in values.items() if key in preset and normalise_value(x) == preset[key]}


def _list_values(scenario: Scenario) -> Values:
    """Return every setting, with `auto` for the weights that follow from the reward's name."""
    values = flatten_table(scenario.model_dump())
    for name, weight in REWARD_WEIGHTS[scenario.reward.name].items():
        if values[f"reward.{name}"] == weight:
            values[f"reward.{name}"] = "auto"
    return values


@functools.cache
def _list_preset_values(name: str) -> Values:
    return _list_values(validate_section(Scenario, _read_preset(name)))


def _read_preset(name: str) -> Values:
    base, values = _parse_scenario_text(PRESETS[name].read_text(encoding="utf-8"), name, name)
    return _overlay(_read_preset(base), values) if base else values


def _parse_scenario_text(text: str, name: str, origin: str) -> tuple[str | None, Values]:
    """Return the name of the file's base preset, if it has one, and the file's own values."""
    values = flatten_table(parse_toml(text, origin))
    if not values:
        raise InputError(f"{origin} contains no settings.")
    base = str(values.pop("base")) if "base" in values else None
    if base is not None and base not in PRESETS:
        raise InputError(f"base='{base}' is not a preset. {suggest_name(base, PRESETS)}")
    return base, {"name": name, "description": ""} | values


def _overlay(inherited: Values, changes: Values) -> Values:
    invalid = {key for cause, keys in _DEPENDENT_KEYS.items() if changes.get(cause) for key in keys}
    return {key: value for key, value in inherited.items() if key not in invalid} | changes


def _resolve_paths(values: Values, directory: Path) -> Values:
    """Make paths absolute, so that a run finds its input files from any working directory."""
    resolved = dict(values)
    for key in (x for x in PATH_KEYS if isinstance(values.get(x), str | Path) and values[x]):
        try:
            resolved[key] = str((directory / Path(values[key]).expanduser()).resolve())
        except (ValueError, RuntimeError, OSError) as error:
            raise InputError(f"{key}={values[key]!r:.60} is not a path: {error}") from None
    return resolved


def _fill_table(table: Any, section: Section, values: Values, prefix: str = "") -> Any:
    """Add the settings of `section` to the tomlkit `table`, and return the table."""
    for key, value in section:
        if isinstance(value, Section):
            table[key] = _fill_table(tomlkit.table(), value, values, f"{key}.")
        elif isinstance(value, dict):
            for name, part in value.items():
                child = _fill_table(tomlkit.table(), part, values, f"{key}.{name}.")
                table.setdefault(key, tomlkit.table(is_super_table=True))[name] = child
        else:
            description = type(section).model_fields[key].description or ""
            for line in textwrap.wrap(description, _COMMENT_WIDTH, break_on_hyphens=False):
                table.add(tomlkit.comment(line))
            table[key] = values[prefix + key]
    return table
