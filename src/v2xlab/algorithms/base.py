"""The `Algorithm` protocol, which the built-in algorithms and users' algorithms both implement."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from numpy.typing import NDArray

from v2xlab.algorithms.settings import TrainSettings
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.config.section import flatten_table
from v2xlab.core.errors import InputError
from v2xlab.core.random import SplitRng
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import get_env_spec
from v2xlab.envs.spec import Capability
from v2xlab.policies.base import Policy

MAX_TRAINING_BYTES = 2 * 2**30

Logs = dict[str, Array]
"""Values for `metrics.csv`, by column. Each is a scalar, or has one entry for each episode."""
ReportTables = dict[str, list[dict[str, Any]]]
"""Tables by name, each as a list of rows."""


class TrainStep(NamedTuple):
    """The position of one `Algorithm.train_step` in its run."""

    first_episode: Int[Array, ""]
    """The number of episodes before this step."""
    episode_count: Int[Array, ""] | int
    """The episodes that this step counts as. Before a checkpoint it may be below the drop count."""
    drop_indices: Int[Array, " drop"]
    """The training drops of this step, for `env.reset`: one for each parallel episode."""
    progress: Float[Array, ""]
    """The fraction of `train.episodes` that is complete in the middle of this step."""
    run_key: PRNGKeyArray
    """A PRNG key that is the same in every step of the run."""

    @staticmethod
    def create(
        settings: TrainSettings, run_key: PRNGKeyArray, first_episode: Any, episode_count: Any
    ) -> "TrainStep":
        """Return the step that follows `first_episode` episodes, and counts as `episode_count`."""
        drop_indices = first_episode + jnp.arange(settings.round_episodes)
        progress = (first_episode + episode_count / 2) / settings.episodes
        return TrainStep(first_episode, episode_count, drop_indices, progress, run_key)

    @property
    def key(self) -> PRNGKeyArray:
        """A PRNG key for this step alone. It depends only on the seed and `first_episode`."""
        return jax.random.fold_in(self.run_key, self.first_episode)


class TrainState(NamedTuple):
    """A training state for an algorithm that needs only these fields."""

    network: Any
    """The weights, as a pytree."""
    optimiser_state: Any
    """The state of an Optax optimiser."""


class Evaluator(Protocol):
    """Measurement on one scenario, for an algorithm that calibrates or analyses its policy."""

    @property
    def scenario(self) -> Scenario:
        """The scenario that the policy is evaluated on."""

    def make_policy(self, network: Any) -> Policy:
        """Return the policy of `network` for `scenario`, with the run's observation."""

    def measure(self, policies: Sequence[Policy], root: SplitRng, drop_count: int) -> list[Any]:
        """Return each policy's `Estimate`s by metric, on the first `drop_count` drops of `root`."""

    def estimate_mean(self, samples: NDArray, value_range: tuple[float, float]) -> Any:
        """Return the `Estimate` of the mean of independent `samples`."""


class SplitNetwork(NamedTuple):
    """A network in parts for split inference. Each callable is a pytree with its own weights."""

    encoders: list[Callable[[Array, Array, Array, Array], Float[Array, "value batch"]]]
    """For each link: from its power in mW, and its interference, gain to the base station and own
    gain, each `[band, 1, batch]` in the units of a view, to its feedback."""
    decoder: Callable[[Float[Array, "link value batch"]], Int[Array, "link batch"]]
    """From all links' feedback to their bands."""
    value_count: int
    """The number of values in one link's feedback."""


class Algorithm(eqx.Module):
    """A learning algorithm. Register a subclass with `@v2xlab.plugin("algorithm")`.

    A subclass defines `init_network`, `init_state`, `train_step` and `make_policy`. They must be
    pure JAX functions: the trainer compiles them into a loop, and does all validation and I/O.
    """

    settings: Any
    """The run's `train.*` settings, as an instance of `settings_class`. They are static."""

    description: ClassVar[str]
    """One sentence for reports. It defaults to the first paragraph of the class's docstring."""
    settings_class: ClassVar[type[TrainSettings]] = TrainSettings
    """The pydantic model of its `train.*` settings."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its default settings, where they differ from those of `settings_class`."""
    fine_tuning_defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults that replace those when `train.start_from` is set."""
    inherited_settings: ClassVar[tuple[str, ...]] = ()
    """Settings, such as layer sizes, that default to those of the run in `train.start_from`."""
    required_capability: ClassVar[Capability | None] = None
    """The capability that an environment must have, if any."""
    required_view: ClassVar[ViewName | None] = None
    """The observation level that it is defined on. With None, it uses the scenario's `view`."""
    widest_view: ClassVar[ViewName] = "full"
    """The observation level that it uses if the scenario's `view` is wider."""
    unsupported_plugins: ClassVar[tuple[str, ...]] = ()
    """The plugin kinds, `view` or `reward`, that it refuses because it would ignore them."""
    uses_priority: ClassVar[bool] = True
    """If false, it is trained and validated on the reward without the priority classes' terms."""
    keeps_last_checkpoint: ClassVar[bool] = False
    """Whether a run keeps its last weights, and not those with the best validation score."""
    default_for: ClassVar[Literal["payload", "rate", "score"] | None] = None
    """The scenarios in which `compare` trains it by default: those with a finite payload, those
    with an unlimited payload, or those with `reward.scored`."""
    pretrained_presets: ClassVar[tuple[str, ...]] = ()
    """The presets for which the package has pretrained weights. The first is the most general."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "description" not in vars(cls):
            summary = (cls.__doc__ or "A learning algorithm from a plugin.").split("\n\n")[0]
            cls.description = " ".join(summary.split())

    @abc.abstractmethod
    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> Any:
        """Return the initial weights, as any pytree. A run stores a pytree of this structure."""

    @abc.abstractmethod
    def init_state(self, env: Environment, network: Any, key: PRNGKeyArray) -> Any:
        """Return the training state, as any pytree. A checkpoint stores its arrays.

        Args:
            env: The training environment.
            network: The result of `init_network`, or the weights of `train.start_from`.
            key: A PRNG key.
        """

    @abc.abstractmethod
    def train_step(self, env: Environment, state: Any, step: TrainStep) -> tuple[Any, Logs]:
        """Simulate one episode on each of `step.drop_indices`, and update the weights.

        Args:
            env: The training environment. Its drops depend on the run's seed.
            state: The result of `init_state` or of the previous step.
            step: The position in the run, the drops and a PRNG key.

        Returns:
            The next state, with the same structure, shapes and dtypes, and a dict of values to log.
            If all values are scalars, they make one row of `metrics.csv`. If any is shaped
            `[drop]`, each episode gets a row. Give a metric that is reported in dB as linear.
        """

    @abc.abstractmethod
    def make_policy(self, network: Any, scenario: Scenario) -> Policy:
        """Return the policy to evaluate, without exploration.

        Args:
            network: Trained weights.
            scenario: Any scenario with the `describe_requirements` of the training scenario. Its
                `view` and `plugins.view` are those of the training.
        """

    def get_network(self, state: Any) -> Any:
        """Return the weights in `state` that are validated and stored."""
        if not hasattr(state, "network"):
            raise InputError(
                f"The state of {type(self).__name__} has no field 'network'. Return a "
                "v2xlab.TrainState from init_state, or override get_network."
            )
        return state.network

    def describe_requirements(self, scenario: Scenario) -> str:
        """Return, in words, what must be equal in all scenarios that share a set of weights."""
        spec = get_env_spec(scenario)
        return (
            f"{flatten_table(scenario.model_dump())[spec.size_setting]} {spec.agent_name}s, "
            f"{scenario.spectrum.bands} bands and {len(scenario.power.v2v_backoff_db)} power levels"
        )

    def prepare_evaluation(
        self, network: Any, evaluator: Evaluator, seed: int
    ) -> tuple[Policy, list[str]]:
        """Return the policy after any adaptation to `evaluator.scenario`, and notes for its result.

        It runs outside `jax.jit`, and must not use test drops. `seed` is the training seed.
        """
        return evaluator.make_policy(network), []

    def build_report_tables(
        self, network: Any, evaluator: Evaluator, root: SplitRng, drop_count: int, name: str
    ) -> ReportTables:
        """Return tables about the scheme `name`, from at most `drop_count` drops of `root`."""
        return {}

    def split_network(self, network: Any, scenario: Scenario) -> SplitNetwork | None:
        """Return the parts for `v2xlab.halves`, or None if the network cannot be split."""
        return None

    @classmethod
    def is_default_for(cls, scenario: Scenario) -> bool:
        """Return whether `compare` trains it on `scenario` when the user names no algorithm."""
        kind = "payload" if scenario.traffic.has_payload else "rate"
        is_default = cls.default_for == ("score" if scenario.reward.scored else kind)
        return is_default and cls._supports_environment(scenario)

    @classmethod
    def is_pretrained_default_for(cls, scenario: Scenario) -> bool:
        """Return whether `compare` evaluates its pretrained weights, if they fit `scenario`."""
        return bool(cls.pretrained_presets) and cls._supports_environment(scenario)

    @classmethod
    def _supports_environment(cls, scenario: Scenario) -> bool:
        """Return whether the environment of `scenario` has `required_capability`."""
        return cls.required_capability in (None, *get_env_spec(scenario).capabilities)


def has_override(algorithm_class: type[Algorithm], method_name: str) -> bool:
    """Return whether `algorithm_class` defines the optional method `method_name`."""
    return any(method_name in vars(x) for x in algorithm_class.__mro__ if x is not Algorithm)


@functools.singledispatch
def trace_training(algorithm: Algorithm, env: Environment, key: PRNGKeyArray) -> Any:
    """Call all code that training depends on. The traced program identifies a user's code."""
    state = algorithm.init_state(env, algorithm.init_network(env.scenario, key), key)
    step = TrainStep.create(algorithm.settings, key, *jax.random.randint(key, (2,), 1, 3))
    state, logs = algorithm.train_step(env, state, step)
    return state, logs, algorithm.get_network(state)


def require_memory(needed_bytes: int, setting_names: Sequence[str]) -> None:
    """Raise `InputError`, which names the settings to lower, above `MAX_TRAINING_BYTES`."""
    if needed_bytes > MAX_TRAINING_BYTES:
        raise InputError(
            f"This run needs at least {needed_bytes / 2**30:.1f} GiB for its networks, batches and "
            f"episodes; the limit is {MAX_TRAINING_BYTES / 2**30:.0f} GiB. Lower one of "
            f"{', '.join(setting_names)}."
        )
