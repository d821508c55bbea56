"""AMARL: a Q-network for each link, whose input is its observation plus attention over others'."""

import math
from dataclasses import asdict
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from v2xlab.algorithms.base import Evaluator, ReportTables
from v2xlab.algorithms.dqn import DQN
from v2xlab.algorithms.q_network import QNetwork
from v2xlab.config.scenario import Scenario
from v2xlab.core.jit import jit_filtered
from v2xlab.core.random import SplitRng
from v2xlab.core.reductions import sum_mapped_rows
from v2xlab.core.registry import plugin
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import make_environment
from v2xlab.envs.features import Inputs, feature_count
from v2xlab.networks.layers import StackedMLP
from v2xlab.policies.base import BITS_PER_VALUE
from v2xlab.policies.rollout import RolloutStep, rollout_episode

_LOAD_BIN_COUNT = 5
_MAX_REPORT_DROPS = 256
_MAX_REPORT_VALUES = 2**23


class AmarlNetwork(QNetwork):
    """Without `uses_attention`, all other links get the same weight."""

    query: Float[Array, "feature feature"]
    key: Float[Array, "feature feature"]
    value: Float[Array, "feature feature"]
    heads: StackedMLP
    uses_attention: bool = eqx.field(static=True)

    def compute_attention(self, inputs: Inputs) -> Float[Array, "link other batch"]:
        """Return the weights of Eq. 15, over the other links only. They are 0 for a single link."""
        links, width, batch = inputs.shape
        scores = jnp.zeros((links, links, batch))
        if self.uses_attention:
            queries, keys = (jnp.einsum("fg,lfb->glb", w, inputs) for w in (self.query, self.key))
            scores = sum_mapped_rows(lambda q, k: q[:, None] * k, queries, keys) / math.sqrt(width)
        return jax.nn.softmax(scores, axis=1, where=~jnp.eye(links, dtype=bool)[..., None])

    def __call__(self, inputs: Inputs) -> Float[Array, "link action batch"]:
        """Return the action values of Eq. 16 and 17."""
        values = jnp.einsum("fg,lfb->lgb", self.value, inputs)
        weights = self.compute_attention(inputs).swapaxes(0, 1)
        return self.heads(inputs + sum_mapped_rows(lambda w, v: w[:, None] * v, weights, values))

    def signalling_bits(self, scenario: Scenario) -> float:
        """Each link broadcasts its observation."""
        links = scenario.links.count
        return links * len(self.value) * BITS_PER_VALUE if links > 1 else 0


@plugin("algorithm", "amarl")
class Amarl(DQN):
    """AMARL: a deep Q-network for each link, with attention over the other links' observations."""

    default_for = "payload"
    uses_attention: ClassVar[bool] = True

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> AmarlNetwork:
        # The residual sum requires values as wide as the observation; queries and keys match them.
        width = feature_count(scenario)
        attention_key, heads_key = jax.random.split(key)
        query, key = jax.random.normal(attention_key, (2, width, width)) / math.sqrt(width)
        # Random values would mask a link's own observation at the start of training.
        value = jnp.zeros((width, width))
        widths = (width, *self.settings.hidden, scenario.action_count)
        heads = StackedMLP(scenario.links.count, widths, heads_key)
        return AmarlNetwork(query, key, value, heads, self.uses_attention)

    def build_report_tables(
        self, network: Any, evaluator: Evaluator, root: SplitRng, drop_count: int, name: str
    ) -> ReportTables:
        """Return the attention weights of active links: in the first drop, and by others' load."""
        scenario, links = evaluator.scenario, evaluator.scenario.links.count
        if links == 1 or not self.uses_attention:
            return {}
        limit = min(_MAX_REPORT_DROPS, max(2, _MAX_REPORT_VALUES // (scenario.slots * links**2)))
        env, policy = make_environment(scenario, root.split, root), evaluator.make_policy(network)
        first_drop, sums, counts = jax.device_get(
            _measure_attention(env, policy, min(drop_count, limit))
        )
        by_pair = [
            {"link": link, "other": other, "weight": weight}
            for (link, other), weight in np.ndenumerate(first_drop)
            if link != other
        ]
        by_load = [
            {"load_up_to": index / _LOAD_BIN_COUNT}
            | asdict(evaluator.estimate_mean(total[count > 0] / count[count > 0], (0, 1)))
            for index, (total, count) in enumerate(zip(sums, counts, strict=True))
            if (count > 0).sum() >= 2
        ]
        return {"attention": by_pair, "attention_by_load": by_load}


@plugin("algorithm", "amarl-no-attention")
class AmarlWithoutAttention(Amarl):
    """An ablation of AMARL, in which a link gives all other links' observations equal weight."""

    uses_attention = False


@jit_filtered
def _measure_attention(env: Environment, policy: Any, drop_count: int) -> tuple[Array, ...]:
    """Return the first drop's mean weights, and the sums and counts of weights `[bin, drop]`."""

    def select(step: RolloutStep) -> tuple[Array, Array]:
        return policy.network.compute_attention(step.memory.inputs), step.view.load

    drop = env.create_drops(env.root.fold(jnp.arange(drop_count)))
    _, (weight, load) = rollout_episode(env, policy, drop, select)
    # [slot, link, other, drop]
    is_counted = (load > 0)[:, :, None] & ~jnp.eye(env.links, dtype=bool)[..., None]
    weight = jnp.where(is_counted, weight, 0.0)
    first_drop = weight[..., 0].sum(axis=0) / jnp.maximum(is_counted[..., 0].sum(axis=0), 1)
    in_bin = jnp.ceil(load * _LOAD_BIN_COUNT)[..., None] == jnp.arange(_LOAD_BIN_COUNT + 1)
    sums, counts = (
        jnp.einsum("sod,sodb->bd", x.sum(axis=1, dtype=jnp.float32), in_bin.astype(jnp.float32))
        for x in (weight, is_counted)
    )
    return first_drop, sums, counts
