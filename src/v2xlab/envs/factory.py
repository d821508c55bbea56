"""From a scenario to its `Environment`. This is where the task is chosen."""

from typing import Literal

import jax
import numpy as np

from v2xlab.config.roads import MAX_VEHICLES
from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError, suggest_name
from v2xlab.core.random import CounterRng, Split, SplitRng
from v2xlab.core.registry import find_plugin
from v2xlab.envs.base import Environment
from v2xlab.envs.metrics import MetricSpec
from v2xlab.envs.sidelink.environment import BroadcastEnvironment
from v2xlab.envs.spec import EnvSpec
from v2xlab.envs.spectrum_sharing.environment import SpectrumSharingEnvironment
from v2xlab.envs.traced import to_traced_scenario
from v2xlab.mobility.scenes import load_scenes

SplitName = Literal["train", "validation", "test"]
_SPLITS = {"train": Split.TRAIN, "validation": Split.VALIDATION, "test": Split.TEST}
_ENVIRONMENTS: dict[str, type[Environment]] = {
    "unicast": SpectrumSharingEnvironment,
    "broadcast": BroadcastEnvironment,
}
# The speed sets the density. Fleets are padded to these sizes, so a new speed does not recompile.
_FLEET_SIZES = (1024, 4096, MAX_VEHICLES)


def make_environment(
    scenario: Scenario, split: Split = Split.TEST, root: SplitRng | None = None
) -> Environment:
    """Return the environment of `scenario`.

    Args:
        scenario: The validated settings.
        split: Which time split of a trace the vehicles come from.
        root: The generator of the drops. It defaults to that of seed 0 in `split`.
    """
    for kind, name in scenario.plugins.selected:
        find_plugin(kind, name)
    recording, population, vehicle_count = None, None, scenario.vehicle_count
    if scenario.mobility.trace:
        scenes = load_scenes(scenario, split)
        recording, vehicle_count = scenes.recording, scenes.vehicle_count
    elif scenario.mobility.has_density_based_count and not scenario.is_every_vehicle_an_agent:
        population = jax.device_put(np.int32(vehicle_count))
        vehicle_count = min(size for size in _FLEET_SIZES if size >= vehicle_count)
    root, spec = root or CounterRng.from_seed(0, split), get_env_spec(scenario)
    environment_class, traced = _ENVIRONMENTS[scenario.traffic.mode], to_traced_scenario(scenario)
    return environment_class(traced, root, recording, population, vehicle_count, spec)


def make_agent_environment(scenario: Scenario, seed: int, split: Split) -> Environment:
    """Return the environment for agents that observe at the scenario's own `view`."""
    get_env_spec(scenario).require_view(scenario.view, f"Scenario '{scenario.name}'")
    return make_environment(scenario, split, CounterRng.from_seed(seed, split))


def get_env_spec(scenario: Scenario) -> EnvSpec:
    """Return the static properties of the task, without loading a trace."""
    return _ENVIRONMENTS[scenario.traffic.mode].build_spec(scenario)


def list_metric_specs(scenario: Scenario) -> dict[str, MetricSpec]:
    """Return, by name, the specs of the task's metrics and of those in `plugins.metric`."""
    specs: dict[str, MetricSpec] = {}
    environment_class = _ENVIRONMENTS[scenario.traffic.mode]
    for metric in environment_class.build_metrics(scenario, get_env_spec(scenario)):
        for name, spec in metric.list_specs().items():
            if name in specs or any(name in x.sources for x in specs.values()):
                raise InputError(f"plugins.metric = '{name}' repeats the name of another metric.")
            specs[name] = spec
    return specs


def list_paired_metrics(scenario: Scenario) -> list[str]:
    """Return the names of the metrics that are sums over drops, which training also logs."""
    return [name for name, spec in list_metric_specs(scenario).items() if spec.is_paired]


def parse_split(name: str) -> Split:
    """Return the split that the `split` argument of a wrapper names."""
    if name not in _SPLITS:
        raise InputError(f"split = {name!r} is unknown. {suggest_name(str(name), _SPLITS)}")
    return _SPLITS[name]
