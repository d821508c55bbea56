"""Digests of what determines a job besides its settings: input files and user code.

Each is keyed by the setting that names it. Computing one for user code also invalidates the traces
of an outdated version of that code.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from v2xlab.algorithms.base import has_override, trace_training
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS, find_algorithm
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.errors import InputError
from v2xlab.core.files import hash_file
from v2xlab.core.fingerprints import track_call
from v2xlab.core.random import CounterRng, Split
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import make_environment
from v2xlab.envs.plugin_digests import DUMMY_DROP_COUNT, Digests, fingerprint_scenario_plugins
from v2xlab.envs.views import make_dummy_view
from v2xlab.policies.base import Policy
from v2xlab.training.run_config import RunConfig
from v2xlab.training.warm_start import list_input_files

_POLICY_KEY = "algorithm.make_policy"


def list_plugins(scenario: Scenario, config: RunConfig | None) -> list[tuple[str, str]]:
    """Return the kinds and names of the plugins that a policy from `config` uses on `scenario`."""
    plugins = _select_view_plugin(scenario, config).plugins.selected
    if config and config.algorithm not in BUILTIN_ALGORITHMS:
        plugins.append(("algorithm", config.algorithm))
    return plugins


def fingerprint_plugins(
    scenario: Scenario, config: RunConfig | None, split: Split = Split.TEST
) -> Digests:
    """Return the fingerprints of the user code that a policy from `config` runs on `scenario`."""
    view = config.view if config else scenario.view
    digests = fingerprint_scenario_plugins(_select_view_plugin(scenario, config), view)
    if config and config.algorithm not in BUILTIN_ALGORITHMS:

        def call_policy(network: Any, *arguments: Any) -> Any:
            policy = config.make_policy(network, scenario)
            return _call_policy(policy, *arguments), policy.signalling_bits(scenario)

        env = make_environment(scenario, split)
        arguments = eqx.filter_eval_shape(_observe_first_slot, env, view)
        owner, network = (_POLICY_KEY, config.algorithm), config.infer_network_layout()
        digests[_POLICY_KEY] = track_call(owner, call_policy, network, *arguments)
    return digests


def digest_files(files: Mapping[str, Path]) -> Digests:
    """Return the SHA-256 of each file."""
    return {key: hash_file(path) for key, path in files.items()}


def digest_training_inputs(config: RunConfig) -> Digests:
    """Return the digests of the files and user code that the run depends on."""
    # A run that has a checkpoint no longer needs the weights of train.start_from.
    files = {key: path for key, path in list_input_files(config).items() if path.exists()}
    scenario = config.training_scenario
    digests = digest_files(files) | fingerprint_plugins(scenario, config, Split.TRAIN)
    if config.algorithm not in BUILTIN_ALGORITHMS:
        env, key = make_environment(scenario, Split.TRAIN), jax.random.key(0, impl="rbg")
        owner, algorithm = ("algorithm", config.algorithm), config.build_algorithm()
        digests["algorithm"] = track_call(owner, trace_training, algorithm, env, key)
    return digests


def digest_evaluation_inputs(scenario: Scenario, config: RunConfig | None) -> Digests:
    """Return the digests of the files and user code that an evaluation on `scenario` depends on."""
    digests = digest_files(scenario.files) | fingerprint_plugins(scenario, config)
    if config and _POLICY_KEY in digests:
        is_traced = not has_override(find_algorithm(config.algorithm), "prepare_evaluation")
        # An edit to code that is not traced cannot be detected.
        digests[_POLICY_KEY] = digests[_POLICY_KEY] if is_traced else None
    return digests


def require_unchanged(expected: Digests, actual: Digests) -> None:
    """Refuse to store a result under digests other than those of the inputs that it used."""
    for key, digest in actual.items():
        if digest and digest != expected.get(key):
            raise InputError(
                f"The code or data of '{key}' is not what it was when the job was planned, so the "
                "result is discarded. It has changed since, or a worker has another version of it."
            )


def track_policy(policy: Policy, scenario: Scenario) -> None:
    """Invalidate the traces of an outdated version of a user's `Policy` subclass."""
    if not type(policy).__module__.startswith("v2xlab."):
        view = make_dummy_view(scenario, policy.view, DUMMY_DROP_COUNT)
        rng = CounterRng(*jnp.zeros((2, DUMMY_DROP_COUNT), jnp.uint32))
        track_call(type(policy), _call_policy, policy, view, rng)


def _select_view_plugin(scenario: Scenario, config: RunConfig | None) -> Scenario:
    return scenario.with_view_plugin(config.scenario.plugins.view if config else "")


def _observe_first_slot(env: Environment, view: ViewName) -> tuple[Any, CounterRng]:
    state = env.init_state(env.create_drops(env.root.fold(jnp.arange(1))))
    return env.observe(state, view), state.policy_rng


def _call_policy(policy: Policy, view: Any, rng: CounterRng) -> Any:
    return policy(policy.initial_memory(view), view, rng)
