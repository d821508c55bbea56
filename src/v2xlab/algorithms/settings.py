"""The `train.*` settings that several algorithms share. Those of DQN default to AMARL's values."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from v2xlab.config.scenario import Scenario
from v2xlab.config.section import Section

Widths = tuple[Annotated[int, Field(ge=1, le=4096)], ...]
ScaleFactor = Annotated[float, Field(ge=0.01, le=100)]


class TrainSettings(Section):
    """The settings of every algorithm. It is a pydantic model, and a subclass adds fields."""

    episodes: int = Field(3000, ge=1, le=100_000_000)
    """Number of training episodes."""
    parallel_episodes: int = Field(1, ge=1, le=65_536)
    """Episodes in a round: they are simulated together, on different drops, before any update."""
    learning_rate: float = Field(1e-3, gt=0)
    """The optimiser's step size."""
    batch_size: int = Field(512, ge=1, le=65_536)
    """Slots in the minibatch of each update."""
    validate_every: int = Field(100, ge=1, le=10_000_000)
    """Episodes between checkpoints, each of which is evaluated on the validation drops."""
    validation_drops: int = Field(240, ge=2, le=1_000_000)
    """Number of validation drops."""
    start_from: str = ""
    """To fine-tune: a run directory of the same algorithm, or `shipped` for pretrained weights."""

    memory_settings: ClassVar[tuple[str, ...]] = ("parallel_episodes", "batch_size")
    """The settings that the error message for an oversized run suggests lowering."""

    @property
    def round_episodes(self) -> int:
        """The number of drops in one training step."""
        return min(self.parallel_episodes, self.episodes, self.validate_every)

    @property
    def fixed_layout_count(self) -> int | None:
        """The number of vehicle layouts that training cycles through, or None if each is new."""
        return None

    def list_scenarios(self, scenario: Scenario) -> list[Scenario]:
        """Return the scenarios that the training steps of a run on `scenario` cycle through."""
        return [scenario]

    def check_scenario(self, scenario: Scenario) -> None:
        """Raise `InputError` if a new run on `scenario` cannot use these settings."""

    def covers_setting(self, key: str, trained: Scenario, scenario: Scenario) -> bool:
        """Return whether training on `trained` covers the different value of `key` in `scenario`.

        Results carry a note for each setting that is not covered.
        """
        return key.startswith(("goal.", "messages."))


class DQNSettings(TrainSettings):
    """The settings of `DQN`."""

    hidden: Widths = Field((250, 180, 100), max_length=8)
    """Widths of the Q-network's hidden layers."""
    discount: float = Field(0.9, ge=0, le=1)
    """Discount factor per slot."""
    double: bool = False
    """Double DQN: the online network selects the next action, and the target network values it."""
    huber_delta: Annotated[float, Field(gt=0)] | Literal["off"] = "off"
    """The TD error, in scaled reward, above which the loss is linear. `off` is the squared loss."""
    optimiser: Literal["rmsprop", "adam"] = "rmsprop"
    """`rmsprop` or `adam`."""
    momentum: float = Field(0.95, ge=0, lt=1)
    """RMSProp's momentum, or Adam's first-moment decay."""
    rms_decay: float = Field(0.9, ge=0, lt=1)
    """Decay of the mean squared gradient."""
    rms_epsilon: float = Field(0.01, gt=0)
    """Added to the mean squared gradient under the square root."""
    updates_per_episode: int = Field(1, ge=1, le=1000)
    """Gradient updates after each episode."""
    target_period: int = Field(4, ge=1, le=1_000_000)
    """Updates between copies to the target network."""
    weight_averaging: float = Field(0.0, ge=0, lt=1)
    """Decay per update of the exponential moving average of the weights that checkpoints hold."""
    replay_episodes: int = Field(2000, ge=1, le=1_000_000)
    """Capacity of the replay buffer, in episodes."""
    drops: Annotated[int, Field(ge=1, le=1_000_000)] | Literal["unlimited"] = "unlimited"
    """Training drops. With a count they recur under new fading, and the last checkpoint is kept."""
    final_epsilon: float = Field(0.2, ge=0, le=1)
    """The exploration rate falls linearly from 1 to this value."""
    anneal_share: float = Field(0.3, gt=0, le=1)
    """The fraction of the episodes over which the exploration rate falls."""
    reward_scale: float = Field(1.0, gt=0)
    """Rewards are standardised to mean 0 and this standard deviation under the random policy."""

    memory_settings = ("replay_episodes", "parallel_episodes", "batch_size", "hidden")

    @property
    def round_episodes(self) -> int:
        return min(super().round_episodes, self.replay_episodes)

    @property
    def fixed_layout_count(self) -> int | None:
        return None if isinstance(self.drops, str) else self.drops


class EntropySettings(TrainSettings):
    """The settings of an algorithm with an entropy bonus."""

    temperature: tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]] = (0.01, 0.001)
    """The entropy coefficient at the start and at the end of training."""

    def compute_entropy_coefficient(self, progress: Any) -> Any:
        """Interpolate `temperature` geometrically, for `progress` from 0 to 1."""
        initial, final = self.temperature
        return initial * (final / initial) ** progress


class PPOSettings(EntropySettings):
    """The settings of `PPO`."""

    updates_per_round: int = Field(8, ge=1, le=1000)
    """Gradient updates after each round of `parallel_episodes`."""
    clip: float = Field(0.2, gt=0)
    """PPO's clip range for the ratio of an action's new probability to its old one."""
    trace_decay: float = Field(0.9, ge=0, le=1)
    """The GAE lambda, which also gives the critic's targets."""
