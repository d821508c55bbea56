"""The weights of `v2xnet`'s objective, in one unit, for a delivery goal or for the reward."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from v2xlab.config.scenario import Scenario
from v2xlab.core.reductions import PerLink
from v2xlab.envs.spectrum_sharing.rewards import RewardCoefficients

HIGH_MISS_PENALTY = 60.0
"""The miss penalty for `goal.delivery = "high"`, in bit/s/Hz of V2I over a whole episode."""
MISS_PENALTY_RANGE = (0.2, 200.0)
"""The miss penalties that training covers."""
_INTERFERENCE_COST_SCALE = 30.0


class RewardWeights(eqx.Module):
    """Each link knows its own. The drop axis has length 1 unless training randomises them."""

    v2i: Float[Array, ""]
    """The reward for each bit/s/Hz of an uplink in a slot."""
    rate: PerLink
    """The reward for each bit/s/Hz of the link in a slot."""
    delay_penalty: PerLink
    """The penalty for each slot that starts with remaining payload."""
    miss_penalty: Float[Array, " drop"]
    """The penalty for a missed deadline. It is 0 unless the scenario has a delivery goal."""
    class_weight: PerLink
    """The `rate_weight` of the link's priority class, which multiplies `miss_penalty`."""
    interference_penalty: PerLink
    """The penalty in a slot for interference equal to the noise power."""

    @staticmethod
    @eqx.filter_jit
    def from_scenario(scenario: Scenario) -> "RewardWeights":
        """Return the weights of the scenario's delivery goal, or else of its reward."""
        v2i, rate, interference, _ = RewardCoefficients.from_scenario(scenario)
        weight = jnp.ones_like(rate)
        for priority_class in scenario.priority.values():
            weight = weight.at[jnp.array(priority_class.links)].set(priority_class.rate_weight)
        if scenario.has_delivery_goal:
            penalty = jnp.full(1, HIGH_MISS_PENALTY, jnp.float32)
            return RewardWeights(jnp.ones(()), 0 * rate, 0 * rate, penalty, weight, interference)
        delay_penalty = rate * scenario.reward.done_se * scenario.traffic.has_payload
        return RewardWeights(v2i, rate, delay_penalty, jnp.zeros(1), weight, interference)

    def compute_features(self) -> list[Array]:
        """Return the miss penalty, class weight and interference penalty as network inputs."""
        log_penalty = jnp.log(self.miss_penalty / HIGH_MISS_PENALTY)
        return [
            jnp.where(self.miss_penalty > 0, log_penalty / 1.5, 0.0),
            jnp.log(jnp.clip(self.class_weight, 0.1, 30)),
            jnp.log1p(jnp.minimum(self.interference_penalty, 1e-2) * 1e6) / 3,
        ]

    def compute_interference_cost(self, interference_lin: Array) -> Array:
        """Return a cost that is logarithmic once large, so that no close pass dominates a round."""
        cost = self.interference_penalty * interference_lin
        return _INTERFERENCE_COST_SCALE * jnp.log1p(cost / _INTERFERENCE_COST_SCALE)
