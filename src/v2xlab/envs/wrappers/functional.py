"""`jax_env`: an `Environment` from a user's description of a scenario."""

from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.core.jit import use_float32
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import SplitName, make_agent_environment, parse_split
from v2xlab.envs.plugin_digests import refresh_plugins


@use_float32
def jax_env(
    scenario: ScenarioSource = DEFAULT_SCENARIO,
    *,
    overrides: Overrides = None,
    seed: int = 0,
    split: SplitName = "train",
) -> Environment:
    """Return a scenario as an environment of pure JAX functions.

    Args:
        scenario: A preset's name, a TOML file or a `Scenario`.
        overrides: Settings to change, by dotted key.
        seed: The seed of the drops.
        split: `train`, `validation` or `test`. With `test`, the drops are those of `evaluate`.

    Returns:
        The `Environment`, whose arrays have the drop as their last axis.
    """
    resolved = load_scenario(scenario, overrides)
    refresh_plugins(resolved)
    return make_agent_environment(resolved, seed, parse_split(split))
