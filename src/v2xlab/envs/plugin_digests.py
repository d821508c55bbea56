"""Fingerprints of the plugins that a scenario names, keyed by the setting that names each.

Computing one also removes an outdated version of that plugin from JAX's caches.
"""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from v2xlab.channel.pathloss import V2IPath, V2VPath
from v2xlab.config.plugins import Plugins
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.fingerprints import Fingerprint, track_call
from v2xlab.core.registry import find_plugin, reload_edited_plugins
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import make_environment
from v2xlab.envs.metrics import PluginMetric
from v2xlab.envs.records import SlotRecord
from v2xlab.envs.rewards import apply_reward_plugin, init_reward_state
from v2xlab.envs.spec import EnvSpec
from v2xlab.envs.traced import to_traced_scenario
from v2xlab.envs.views import make_dummy_view
from v2xlab.phy.sinr import Allocation

Digests = dict[str, Fingerprint]
DUMMY_DROP_COUNT = 2


def fingerprint_scenario_plugins(scenario: Scenario, view: ViewName) -> Digests:
    """Return the fingerprints of all plugins. A `view` plugin is traced at the level `view`."""
    digests: Digests = {}
    for kind, name in scenario.plugins.selected:
        function, key = find_plugin(kind, name), f"plugins.{kind}"
        argument: Any
        if kind == "view":
            argument = make_dummy_view(scenario, view, DUMMY_DROP_COUNT)
        elif kind == "reward":
            function, argument = functools.partial(_call_reward, name), _infer_record(scenario)[1]
        elif kind == "metric":
            spec, argument = _infer_record(scenario)
            function, key = functools.partial(_call_metric, name, spec), f"{key}.{name}"
        else:
            ones = jnp.ones((scenario.links.count, DUMMY_DROP_COUNT))
            traced = to_traced_scenario(scenario)
            v2v_path = V2VPath(ones, ones > 0, (ones, ones), ones, traced)
            argument = V2IPath(ones, ones, traced) if kind == "v2i_loss" else v2v_path
        digests[key] = track_call((kind, name), function, argument)
    return digests


def refresh_plugins(scenario: Scenario) -> Digests:
    """Reload edited plugins, and return the fingerprints of those that `scenario` names."""
    reload_edited_plugins()
    return fingerprint_scenario_plugins(scenario, scenario.view)


def _infer_record(scenario: Scenario) -> tuple[EnvSpec, SlotRecord]:
    """Return the spec, and a record with shapes in place of its arrays."""
    # Only shapes are needed, and a trace may have no time in some split.
    update = {"trace": "", "vehicles": scenario.vehicle_count} if scenario.mobility.trace else {}
    mobility = scenario.mobility.model_copy(update=update)
    env = make_environment(scenario.model_copy(update={"plugins": Plugins(), "mobility": mobility}))
    record = eqx.filter_eval_shape(_simulate_first_slot, env)
    return env.spec, dataclasses.replace(record, scenario=to_traced_scenario(scenario))


@eqx.filter_jit  # It caches the trace, of which only the shapes are used.
def _simulate_first_slot(env: Environment) -> SlotRecord:
    drop_index = jnp.arange(env.spec.max_batch_size or DUMMY_DROP_COUNT)
    state = env.init_state(env.create_drops(env.root.fold(drop_index)))
    active = env.active(state)
    return env.simulate_slot(state, Allocation(jnp.int32(active), jnp.float32(active)))[1]


def _call_reward(name: str, record: SlotRecord) -> Any:
    state, record = apply_reward_plugin(name, init_reward_state(name, *record.active.shape), record)
    return state, record.agent_rewards


def _call_metric(name: str, spec: EnvSpec, record: SlotRecord) -> Any:
    assert record.scenario
    metric = PluginMetric(name, record.scenario, spec)
    state = metric.update(metric.init(*record.active.shape), record)
    # The spec is hashed with the program, because the estimator decides the results too.
    return state, metric.compute(state), jnp.array(list(repr(metric.list_specs()).encode()))
