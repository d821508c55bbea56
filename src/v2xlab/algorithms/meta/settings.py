"""The training settings of `meta-rl`."""

from typing import Self

from pydantic import Field, model_validator

from v2xlab.algorithms.settings import ScaleFactor, TrainSettings, Widths
from v2xlab.config.scenario import Scenario


class MetaSettings(TrainSettings):
    """The settings of `meta-rl`."""

    hidden: Widths = Field((64, 64), max_length=8)
    """Widths of the hidden layers of the Q-network, the actor and the critic."""
    discount: float = Field(0.9, ge=0, le=1)
    """Discount factor per slot."""
    target_rate: float = Field(0.05, gt=0, le=1)
    """The Polyak step size of the target networks in each update."""
    epsilon: float = Field(0.3, ge=0, le=1)
    """The probability of a random band during training and adaptation."""
    test_epsilon: float = Field(0.1, ge=0, le=1)
    """That probability in evaluation. With 0, two links that collide may never separate."""
    power_noise: float = Field(0.3, ge=0, le=10)
    """The standard deviation of the exploration noise, as a fraction of the highest power."""
    tasks: int = Field(4, ge=1, le=1024)
    """Tasks in each round. They divide its episodes, half for support and half for query."""
    payload_factors: tuple[ScaleFactor, ScaleFactor] = (0.5, 3.0)
    """A task's payload lies between these multiples of the scenario's."""
    speed_factors: tuple[ScaleFactor, ScaleFactor] = (0.5, 2.0)
    """A task's speeds lie between these multiples of the scenario's."""
    updates_per_round: int = Field(4, ge=1, le=1000)
    """Meta-updates after each round of `parallel_episodes`."""
    inner_rate: float = Field(1e-3, gt=0)
    """The step size of the inner loop, within one task. Gradients are clipped to norm 1."""
    inner_steps: int = Field(1, ge=0, le=100)
    """Inner-loop steps before each meta-update. With 0, the tasks are trained jointly."""
    adaptation_steps: int = Field(8, ge=0, le=10_000)
    """Inner-loop steps on the evaluation scenario, each on a new batch."""
    adaptation_episodes: int = Field(128, ge=1, le=1024)
    """Episodes of that scenario, on separate drops, from which those batches are sampled."""

    @property
    def round_episodes(self) -> int:
        return self.parallel_episodes

    def covers_setting(self, key: str, trained: Scenario, scenario: Scenario) -> bool:
        if key == "traffic.payload_bytes":
            low, high = (x * trained.traffic.payload_bits for x in self.payload_factors)
            return low <= scenario.traffic.payload_bits <= high
        if key == "mobility.speed_mps":
            (slowest, fastest), (low, high) = scenario.mobility.speed_mps, self.speed_factors
            trained_mps = trained.mobility.speed_mps
            return low * trained_mps[0] <= slowest and fastest <= high * trained_mps[1]
        return super().covers_setting(key, trained, scenario)

    @model_validator(mode="after")
    def _check_task_count(self) -> Self:
        if self.parallel_episodes % (2 * self.tasks):
            raise ValueError(
                f"train.parallel_episodes = {self.parallel_episodes} must be a multiple of "
                f"2 x train.tasks = {2 * self.tasks}."
            )
        return self
