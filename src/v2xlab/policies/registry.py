"""The built-in policies that need no training, by name."""

from collections.abc import Callable
from typing import NamedTuple

from v2xlab.config.scenario import Scenario
from v2xlab.envs.factory import get_env_spec
from v2xlab.envs.spectrum_sharing.rewards import RewardCoefficients
from v2xlab.envs.traced import to_traced_scenario
from v2xlab.policies.base import Policy
from v2xlab.policies.exhaustive import BruteForce, Optimum
from v2xlab.policies.heuristics import BestSinr, LeastInterference, Silent, make_random_policy
from v2xlab.policies.local_search import BestResponse
from v2xlab.policies.matching import Solen, SolenOriginal
from v2xlab.policies.sps import Sps
from v2xlab.policies.wmmse import Wmmse


class BuiltinPolicy(NamedTuple):
    """An entry of `BUILTIN_POLICIES`."""

    build: Callable[[Scenario], Policy]
    description: str
    """One sentence, which reports show."""
    is_default: Callable[[Scenario], bool] = lambda scenario: True
    """Whether `compare` includes it, provided that it can run on the scenario."""


def _has_links(scenario: Scenario) -> bool:
    return "link_budget" in get_env_spec(scenario).capabilities


def _make_sps_entry(mode: str, title: str) -> BuiltinPolicy:
    return BuiltinPolicy(
        lambda scenario: Sps.from_scenario(scenario, mode),
        f"Sensing-based semi-persistent scheduling as in {title}.",
        lambda scenario: not _has_links(scenario) and scenario.sps.mode != mode,
    )


BUILTIN_POLICIES = {
    "silent": BuiltinPolicy(
        lambda _: Silent(), "No V2V transmission: the upper bound of the V2I rate.", _has_links
    ),
    "random": BuiltinPolicy(make_random_policy, "A uniformly random choice of resources."),
    "least-interference": BuiltinPolicy(
        lambda _: LeastInterference(), "Full power on the band with the least sensed interference."
    ),
    "best-sinr": BuiltinPolicy(
        lambda _: BestSinr(), "Full power on the band with the highest SINR against the uplink."
    ),
    "sps": BuiltinPolicy(Sps.from_scenario, "Sensing-based semi-persistent scheduling."),
    "sps-lte": _make_sps_entry("lte", "LTE Mode 4"),
    "sps-nr": _make_sps_entry("nr", "NR Mode 2"),
    "best-response": BuiltinPolicy(
        lambda scenario: BestResponse(scenario.power.transmit_level_count),
        "A centralised local search for the V2V sum rate of each slot.",
        lambda scenario: scenario.traffic.has_payload,
    ),
    "brute-force": BuiltinPolicy(
        lambda scenario: BruteForce(scenario.power.transmit_level_count),
        "A centralised exhaustive search for the V2V sum rate of each slot.",
        lambda scenario: scenario.traffic.has_payload,
    ),
    "solen": BuiltinPolicy(
        Solen.from_scenario,
        "A centralised matching of at most one link per band, for the weighted sum rate.",
        lambda scenario: not scenario.traffic.has_payload,
    ),
    "solen-original": BuiltinPolicy(
        SolenOriginal.from_scenario,
        "A centralised matching on large-scale CSI, for the V2I rate under a V2V outage target.",
        lambda scenario: not scenario.traffic.has_payload,
    ),
    "optimum": BuiltinPolicy(
        lambda scenario: Optimum(to_traced_scenario(scenario)),
        "A centralised exhaustive search for the reward of each slot.",
        lambda scenario: bool(scenario.priority) or not scenario.traffic.has_payload,
    ),
    "greedy": BuiltinPolicy(
        BestResponse.make_greedy,
        "A centralised greedy search for the weighted sum rate.",
        lambda _: False,
    ),
    "wmmse": BuiltinPolicy(
        lambda scenario: Wmmse(RewardCoefficients.from_scenario(scenario)),
        "Centralised WMMSE power control, with band selection, for the weighted sum rate.",
        lambda scenario: scenario.reward.scored,
    ),
}
