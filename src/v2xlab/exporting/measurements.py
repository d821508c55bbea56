"""The inputs of an exported model, in dB, bytes and ms, and their conversion to an observation."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.units import from_db
from v2xlab.envs.links import find_neighbours
from v2xlab.envs.views import PartialView, make_dummy_view
from v2xlab.phy.sinr import (
    compute_noise_dbm,
    compute_power_levels_mw,
    compute_v2i_gain_lin,
    compute_v2v_gain_lin,
)


class InputSpec(NamedTuple):
    axes: tuple[str, ...]
    description: str
    """It is stored in the model."""
    dtype: Any = jnp.float32

    @property
    def is_per_link(self) -> bool:
        return self.axes[:1] == ("link",)


_LINK_BAND = ("link", "band")
INPUT_SPECS = {
    "interference_dbm": InputSpec(_LINK_BAND, "noise plus interference in the last slot"),
    "remaining_bytes": InputSpec(("link",), "payload still to send"),
    "remaining_ms": InputSpec((), "time to the deadline, this slot included"),
    "neighbours": InputSpec(("link", "neighbour"), "links that it hears, rising", jnp.int32),
    "own_loss_db": InputSpec(_LINK_BAND, "from its transmitter to its receiver"),
    "loss_to_bs_db": InputSpec(_LINK_BAND, "from its transmitter to the base station"),
    "uplink_dbm": InputSpec(_LINK_BAND, "power received from each band's uplink"),
    "incoming_loss_db": InputSpec(("link", "tx", "band"), "from every link's transmitter"),
    "receiver_sends": InputSpec(("link", "tx"), "whether its receiver is that sender", jnp.bool_),
    "mean_loss_to_bs_db": InputSpec(("link",), "without fast fading"),
    "mean_incoming_loss_db": InputSpec(("link", "tx"), "without fast fading"),
    "tx_m": InputSpec(("link", "xy"), "its transmitter, from the base station"),
    "rx_m": InputSpec(("link", "xy"), "its receiver, from the base station"),
    "v2i_signal_dbm": InputSpec(("band",), "each uplink's power at the base station"),
}


def get_input_shapes(scenario: Scenario) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shape and dtype of each measurement of one slot."""
    link_count = scenario.links.count
    lengths = {"link": link_count, "tx": link_count, "band": scenario.spectrum.bands, "xy": 2}
    lengths["neighbour"] = min(scenario.messages.neighbours, link_count - 1)
    return {
        name: jax.ShapeDtypeStruct(tuple(lengths[axis] for axis in spec.axes), spec.dtype)
        for name, spec in INPUT_SPECS.items()
    }


def build_view(scenario: Scenario, view: ViewName, inputs: Mapping[str, Array]) -> PartialView:
    """Return the observation of one drop. Values that the scenario fixes need no input."""
    traffic, link_count = scenario.traffic, scenario.links.count

    def get_input(name: str) -> Array:
        """Return it with the axes of an observation: the link, and then the drop, come last."""
        return (inputs[name].T if INPUT_SPECS[name].is_per_link else inputs[name])[..., None]

    def get_power_lin(name: str) -> Array:
        return from_db(get_input(name) - compute_noise_dbm(scenario))

    def get_v2v_gain_lin(name: str) -> Array:
        return compute_v2v_gain_lin(scenario, get_input(name), jnp.array(False))

    neighbours, pair_zeros = get_input("neighbours"), jnp.zeros((link_count, link_count, 1))
    if len(neighbours) == link_count - 1:
        neighbours = find_neighbours(pair_zeros, link_count)
    shares_vehicles = scenario.links.pairing == "nearest"
    sent_by_receiver = get_input("receiver_sends") if shares_vehicles else pair_zeros.astype(bool)
    load = get_input("remaining_bytes") * 8 / traffic.payload_bits
    fields = {
        "sensed_lin": get_power_lin("interference_dbm"),
        "load": load if traffic.has_payload else jnp.ones(load.shape),
        "time_left": inputs["remaining_ms"] / traffic.deadline_ms,
        "payload_bits": jnp.asarray(traffic.payload_bits),
        "levels_mw": compute_power_levels_mw(scenario),
        "neighbours": neighbours,
        "own_gain_lin": get_v2v_gain_lin("own_loss_db"),
        "bs_gain_lin": compute_v2i_gain_lin(scenario, get_input("loss_to_bs_db")),
        "uplink_lin": get_power_lin("uplink_dbm"),
        "incoming_gain_lin": get_v2v_gain_lin("incoming_loss_db"),
        "sent_by_receiver": sent_by_receiver,
        "slow_bs_gain_lin": compute_v2i_gain_lin(scenario, get_input("mean_loss_to_bs_db")),
        "slow_incoming_gain_lin": get_v2v_gain_lin("mean_incoming_loss_db"),
        "tx_m": get_input("tx_m"),
        "rx_m": get_input("rx_m"),
        "v2i_signal_lin": get_power_lin("v2i_signal_dbm"),
        "silences": sent_by_receiver & scenario.has_half_duplex_conflicts,
        "uplink_mw": from_db(scenario.power.v2i_dbm),
    }
    dummy = make_dummy_view(scenario, view)
    return dataclasses.replace(dummy, **{k: v for k, v in fields.items() if hasattr(dummy, k)})
