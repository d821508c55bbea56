"""Policies that need neither training nor messages."""

import jax.numpy as jnp
from jax import Array

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import argmax, argmin, make_index_column, take_along_leading_axis
from v2xlab.envs.factory import get_env_spec
from v2xlab.envs.views import LocalView, PartialView
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Decision, Policy


class Silent(Policy):
    """No link transmits, which gives the upper bound of the V2I rate."""

    def __call__(self, memory: None, view: PartialView, noise: CounterRng) -> Decision:
        return None, Allocation(jnp.zeros(view.load.shape, jnp.int32), jnp.zeros(view.load.shape))


class Random(Policy):
    """A uniformly random band and power level in every slot."""

    def __call__(self, memory: None, view: PartialView, noise: CounterRng) -> Decision:
        level = noise.integer(make_index_column(len(view.load)), len(view.levels_mw))
        power_mw = take_along_leading_axis(view.levels_mw, level)
        return None, Allocation(_sample_band(view, noise), power_mw)


class RandomSelection(Policy):
    """Each packet is sent at full power, in a uniformly random slot and band of its period."""

    period_slots: int

    def __call__(self, memory: None, view: PartialView, noise: CounterRng) -> Decision:
        remaining_slots = jnp.round(view.time_left * self.period_slots)
        transmits = noise.uniform(make_index_column(len(view.load))) * remaining_slots < 1
        power_mw = jnp.where(transmits, view.levels_mw[0], 0.0)
        return None, Allocation(_sample_band(view, noise), power_mw)


def make_random_policy(scenario: Scenario) -> Policy:
    """Return the policy that chooses uniformly among the resources of the task."""
    spec = get_env_spec(scenario)
    has_packets = "single_slot_packets" in spec.capabilities
    return RandomSelection(spec.period_slots) if has_packets else Random()


class LeastInterference(Policy):
    """Full power on the band on which the receiver sensed the least interference."""

    def __call__(self, memory: None, view: PartialView, noise: CounterRng) -> Decision:
        return None, _allocate_full_power(argmin(view.sensed_lin), view)


class BestSinr(Policy):
    """Full power on the band with the highest SINR, counting only the uplink's interference."""

    view = "local"

    def __call__(self, memory: None, view: LocalView, noise: CounterRng) -> Decision:
        return None, _allocate_full_power(argmax(view.own_gain_lin / (1 + view.uplink_lin)), view)

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        return 2 * scenario.links.count * scenario.spectrum.bands


def _sample_band(view: PartialView, rng: CounterRng) -> Array:
    """It uses the draws that follow the callers' one draw for each link."""
    band_count, link_count, _ = view.sensed_lin.shape
    return rng.integer(link_count + make_index_column(link_count), band_count)


def _allocate_full_power(band: Array, view: PartialView) -> Allocation:
    return Allocation(band, jnp.full(band.shape, view.levels_mw[0]))
