"""The units of the priority paper's Table 2: sums over 1000 slots of bit/s/Hz and of milliwatts."""

import pandas as pd

from v2xlab.config.scenario import Scenario
from v2xlab.envs.metrics import MetricSpec

PAPER_UNIT_SPECS = {
    "v2v_rate": MetricSpec("V2V rate", digits=0),
    "v2i_rate": MetricSpec("V2I rate", digits=0),
    "priority_interference": MetricSpec("Priority interference", digits=1),
    "common_interference": MetricSpec("Common interference", digits=1),
}


def get_paper_units(scenario: Scenario) -> dict[str, tuple[str, float, float]]:
    """Return each metric's name in the paper's units, and the factor and offset that convert it."""
    per_mbps = 1000 / scenario.spectrum.bandwidth_mhz
    return {
        "v2v_sum_rate_mbps": ("v2v_rate", per_mbps / scenario.links.count, 0.0),
        "v2i_sum_rate_mbps": ("v2i_rate", per_mbps / scenario.spectrum.bands, 0.0),
        "priority_interference_dbm": ("priority_interference", 1.0, 30.0),
        "common_interference_dbm": ("common_interference", 1.0, 30.0),
    }


def to_paper_units(table: pd.DataFrame, scenario: Scenario) -> pd.DataFrame:
    """Convert the rows of a table with `metric`, `mean`, `low` and `high`. Others are omitted."""
    parts = []
    for metric, (name, factor, offset) in get_paper_units(scenario).items():
        part = table[table["metric"] == metric].assign(metric=name)
        parts.append(part.assign(**{x: part[x] * factor + offset for x in ("mean", "low", "high")}))
    return pd.concat(parts)
