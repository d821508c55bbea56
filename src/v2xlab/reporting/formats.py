"""The text of estimates and settings, and the choice of the metrics that are shown."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from v2xlab.config.scenario import Scenario
from v2xlab.envs.factory import get_env_spec
from v2xlab.envs.metrics import MetricSpec
from v2xlab.evaluation.jackknife import Estimate
from v2xlab.evaluation.summary import list_result_specs

Specs = dict[str, MetricSpec]
REWARD = "objective"
"""The name of the mean reward per slot, in results and in training logs."""

# By the suffix of a setting's key. Of two suffixes that match, the first applies.
_UNITS = {"dbm_per_hz": "dBm/Hz", "per_km": "per km", "mps": "m/s", "se": "bit/s/Hz"} | {
    unit.lower(): unit
    for unit in ("dBm", "dBi", "dB", "GHz", "MHz", "kHz", "ms", "s", "m", "deg", "bytes", "slots")
}
# The settings for which the words of the key are not a good title.
_SETTING_TITLES = {
    "power.v2v_max_dbm": "Maximum V2V power (dBm)",
    "power.v2i_dbm": "V2I power (dBm)",
    "links.count": "Number of V2V links",
    "spectrum.bands": "Number of sub-bands",
    "traffic.mode": "Traffic mode",
    "feedback.input_noise_db": "Input noise (dB)",
    "train.feedback_values": "Feedback values per link",
    "train.hidden": "Hidden layer widths",
    "view": "Observation level",
    "judged_on": "Evaluation split",
}


def format_estimate(estimate: Estimate, digits: int, sign: str = "") -> str:
    """Return `mean [low, high]`, followed by `*` if the interval covers training seeds.

    Args:
        estimate: The value. A NaN mean, which has no data, gives `none [-]`.
        digits: The number of decimal places.
        sign: `+` prints the sign of positive values too, as for differences.
    """
    if math.isnan(estimate.mean):
        return "none [-]"
    mean, low, high = (
        f"{x:{sign}.{digits}f}" for x in (estimate.mean, estimate.low, estimate.high)
    )
    return f"{mean} [{low}, {high}]{'*' * bool(estimate.covers_training_seeds)}"


def describe_intervals(estimates: Sequence[Estimate]) -> str:
    """Return the legend that says what the intervals of `estimates` cover."""
    covers_seeds = any(x.covers_training_seeds for x in estimates)
    seeds = "and, where marked *," if covers_seeds else "but not"
    legend = f"The 95 % intervals cover test drops {seeds} training seeds."
    if not all(x.is_bounded for x in estimates):
        legend += " An end of inf means that the sample cannot bound the value; use more drops."
    return legend


def format_setting_title(key: str) -> str:
    """Return a setting's default label, such as `Payload (bytes)` for `traffic.payload_bytes`."""
    if key in _SETTING_TITLES:
        return _SETTING_TITLES[key]
    suffix = next((x for x in _UNITS if key.endswith(f"_{x}")), "")
    words = re.sub(r"^(traffic|mobility|spectrum|train|priority)\.", "", key.removesuffix(suffix))
    words = re.sub(r"[._]", " ", words).strip()
    words = re.sub(r"\b(v2[vi]|n?los|sps|csi|mcs|rms|prbs)\b", lambda x: x[0].upper(), words)
    unit = "per mW" if key.endswith(".interference_weight") else _UNITS.get(suffix)
    return words[:1].upper() + words[1:] + (f" ({unit})" if unit else "")


def format_axis_value(value: object) -> str:
    """Return a value of a study's axis as text, such as `10-15` for a range of speeds."""
    if isinstance(value, list | tuple):
        return "-".join(map(format_axis_value, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def to_axis_value(value: Any) -> Any:
    """Return a value of a study's axis as it is stored in a DataFrame: a list becomes JSON."""
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def select_figure_specs(scenario: Scenario) -> Specs:
    """Return the headline metrics, any priority interference, and those of `plugins.metric`."""
    specs, headline = list_result_specs(scenario), get_env_spec(scenario).headline_metrics
    names = (*headline, "priority_interference_dbm", *scenario.plugins.metric)
    return {name: specs[name] for name in names if name in specs}


def list_shown_groups(scenario: Scenario) -> list[str]:
    """Return the groups of links, without a group that has the same links as an earlier one."""
    groups = scenario.link_groups
    members = [set(links) for links in groups.values()]
    return [name for index, name in enumerate(groups) if members[index] not in members[:index]]
