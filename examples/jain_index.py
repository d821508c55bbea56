"""Jain's fairness index as a metric with state. It reaches tables, figures and intervals.

python examples/jain_index.py
v2xlab evaluate random v2xnet --plugin examples/jain_index.py --set plugins.metric=jain_index
"""

import jax
import jax.numpy as jnp

import v2xlab


@v2xlab.plugin("metric", name="jain_index")
class JainIndex(v2xlab.Metric):
    """(sum x)^2 / (n sum x^2), where x is a link's mean rate while it has data to send.

    It is 1 if all links have the same rate, and 1 / n if one link has all of it.
    """

    spec = v2xlab.MetricSpec("Jain's index", value_range=(0, 1), higher_is_better=True)

    def init(self, agent_count: int, drop_count: int) -> tuple[jax.Array, jax.Array]:
        zeros = jnp.zeros((agent_count, drop_count))
        return zeros, zeros

    def update(self, state: tuple, record: v2xlab.PlayedSlot) -> tuple[jax.Array, jax.Array]:
        rate_sum_mbps, active_slots = state
        return rate_sum_mbps + record.v2v_rate_mbps, active_slots + record.active

    def compute(self, state: tuple) -> jax.Array:
        rate_sum_mbps, active_slots = state
        rate_mbps = rate_sum_mbps / active_slots  # [link, drop]
        mean_square = (rate_mbps**2).mean(axis=0)
        # Links that are all silent have equal rates.
        return jnp.where(mean_square > 0, rate_mbps.mean(axis=0) ** 2 / mean_square, 1.0)


if __name__ == "__main__":
    policies = ["random", "least-interference", "v2xnet"]
    result = v2xlab.evaluate(policies, "paper-amarl", overrides={"plugins.metric": "jain_index"})
    print(result.table().query("metric == 'jain_index'").to_string(index=False))
