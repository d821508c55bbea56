"""`RunConfig`, which determines the result of a training run, and the run's `Evaluator`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
from numpy.typing import NDArray

from v2xlab.algorithms.base import Algorithm
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS, find_algorithm
from v2xlab.algorithms.settings import TrainSettings
from v2xlab.config.applicability import find_unused_settings
from v2xlab.config.scenario import VIEW_NAMES, Scenario, ViewName
from v2xlab.config.section import flatten_table
from v2xlab.core.errors import InputError, require_range
from v2xlab.core.random import MAX_SEED, SplitRng
from v2xlab.envs.factory import get_env_spec
from v2xlab.evaluation.jackknife import Estimate, compute_mean, estimate_metrics
from v2xlab.evaluation.measurement import measure_policies
from v2xlab.policies.base import Policy

# Prefixes of the settings that do not change the problem that a trained policy meets.
_IGNORED_DIFFERENCES = (
    "name",
    "description",
    "view",
    "plugins.view",
    "plugins.metric",
    "reward.scored",
    "mobility.episodes_per_drop",
    "sps.",
)


@dataclass(frozen=True)
class RunConfig:
    """The algorithm, seed, scenario and `train.*` settings of a run.

    Its scenario has no `plugins.metric`, because a metric does not affect training.
    """

    algorithm: str
    seed: int
    scenario: Scenario
    settings: TrainSettings

    def __post_init__(self) -> None:
        plugins = self.scenario.plugins.model_copy(update={"metric": ()})
        object.__setattr__(self, "scenario", self.scenario.model_copy(update={"plugins": plugins}))
        require_range("seed", self.seed, 0, MAX_SEED)
        self._require_environment(f"Algorithm '{self.algorithm}'", self.scenario)
        for kind in find_algorithm(self.algorithm).unsupported_plugins:
            if getattr(plugins, kind):
                builtins = BUILTIN_ALGORITHMS.items()
                names = [name for name, x in builtins if kind not in x.unsupported_plugins]
                raise InputError(
                    f"{self.algorithm} cannot be trained with plugins.{kind}, because it computes "
                    f"its own {kind}. These algorithms can: {', '.join(names)}."
                )

    @property
    def view(self) -> ViewName:
        """The observation level of the run's policy."""
        algorithm, offered = find_algorithm(self.algorithm), get_env_spec(self.scenario).views[-1]
        widest = min(self.scenario.view, algorithm.widest_view, offered, key=VIEW_NAMES.index)
        return algorithm.required_view or widest

    @property
    def training_scenario(self) -> Scenario:
        """The scenario with the algorithm's own observation level and reward."""
        classes = self.scenario.priority
        if not find_algorithm(self.algorithm).uses_priority:
            neutral = {"interference_weight": 0.0, "rate_weight": 1.0}
            classes = {name: x.model_copy(update=neutral) for name, x in classes.items()}
        return self.scenario.model_copy(update={"view": self.view, "priority": classes})

    def build_algorithm(self) -> Algorithm:
        """Return the algorithm with the run's settings."""
        return find_algorithm(self.algorithm)(self.settings)

    def infer_network_layout(self) -> Any:
        """Return the network with a `jax.ShapeDtypeStruct` in place of each array."""
        init_network, scenario = self.build_algorithm().init_network, self.training_scenario
        return eqx.filter_eval_shape(lambda: init_network(scenario, jax.random.key(0)))

    def make_policy(self, network: Any, scenario: Scenario) -> Policy:
        """Return the policy for `scenario`, with the observation that it was trained on."""
        scenario = scenario.with_view_plugin(self.scenario.plugins.view)
        scenario = scenario.model_copy(update={"view": self.view})
        policy = self.build_algorithm().make_policy(network, scenario)
        allowed = VIEW_NAMES[: VIEW_NAMES.index(self.view) + 1]
        if not isinstance(policy, Policy) or policy.view not in allowed:
            raise InputError(
                f"make_policy of algorithm '{self.algorithm}' must return a v2xlab.Policy whose "
                f"view is at most '{self.view}'; got {type(policy).__name__} with "
                f"view={getattr(policy, 'view', None)!r}."
            )
        policy.check(scenario)
        return policy.for_scenario(scenario)

    def is_allowed_by(self, scenario: Scenario) -> bool:
        """Return whether the scenario's `view` includes the run's observation level."""
        return VIEW_NAMES.index(self.view) <= VIEW_NAMES.index(scenario.view)

    def find_config_differences(self, scenario: Scenario) -> dict[str, tuple[Any, Any]]:
        """Return the settings of `scenario` that training did not cover, as (trained, actual)."""
        actual = flatten_table(scenario.strip_directories().model_dump())
        unused_keys = find_unused_settings(scenario)

        def compare_with(training_scenario: Scenario) -> dict[str, tuple[Any, Any]]:
            trained = flatten_table(training_scenario.strip_directories().model_dump())
            return {
                key: (trained.get(key), actual.get(key))
                for key in trained | actual
                if trained.get(key) != actual.get(key)
                and key not in unused_keys
                and not key.startswith(_IGNORED_DIFFERENCES)
                and not self.settings.covers_setting(key, training_scenario, scenario)
            }

        return min(map(compare_with, self.settings.list_scenarios(self.scenario)), key=len)

    def require_compatible(self, name: str, scenario: Scenario) -> None:
        """Raise `InputError`, which names the policy `name`, unless it can run on `scenario`."""
        self._require_environment(f"Policy '{name}'", scenario)
        describe = self.build_algorithm().describe_requirements
        trained, actual = describe(self.scenario), describe(scenario)
        if actual != trained:
            raise InputError(
                f"{name} does not fit the scenario '{scenario.name}': it was trained for "
                f"{trained}, and the scenario has {actual}."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `run.json` stores."""
        settings = {"train": self.settings.model_dump(), "scenario": self.scenario.model_dump()}
        return {"algorithm": self.algorithm, "seed": self.seed} | settings

    def _require_environment(self, subject: str, scenario: Scenario) -> None:
        spec = get_env_spec(scenario)
        if capability := find_algorithm(self.algorithm).required_capability:
            spec.require_capability(capability, subject)
        spec.require_view(self.view, subject)
        if not self.is_allowed_by(scenario):
            raise InputError(
                f"{subject} does not fit the scenario '{scenario.name}': it needs the "
                f"'{self.view}' view, and the scenario's view is '{scenario.view}'. Allow it with "
                f"--set view={self.view}."
            )


@dataclass(frozen=True)
class RunEvaluator:
    """It implements `v2xlab.algorithms.base.Evaluator` for one run on one scenario."""

    run_config: RunConfig
    scenario: Scenario

    def make_policy(self, network: Any) -> Policy:
        return self.run_config.make_policy(network, self.scenario)

    def measure(
        self, policies: Sequence[Policy], root: SplitRng, drop_count: int
    ) -> list[dict[str, Estimate]]:
        named = [(self.run_config.algorithm, policy) for policy in policies]
        accumulators = measure_policies(self.scenario, named, root, drop_count, episode_count=1)
        return [estimate_metrics(x.compute_metrics()) for x in accumulators]

    def estimate_mean(self, samples: NDArray, value_range: tuple[float, float]) -> Estimate:
        return replace(compute_mean(samples), value_range=value_range).estimate()
