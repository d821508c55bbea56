"""Observations as the input features of a neural network."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.core.registry import call_plugin
from v2xlab.core.units import from_db, to_db
from v2xlab.envs.views import FullView, LocalView, PartialView, make_dummy_view

Inputs = Float[Array, "link feature batch"]

PAYLOAD_AND_TIME_FEATURES = jnp.s_[:, -2:]
"""The index of the remaining payload and the remaining time in the built-in features."""


def compute_features(view: PartialView, plugin: str = "") -> Float[Array, "link feature drop"]:
    """Return the features of `view`, or those of the view plugin `plugin`.

    A power becomes `(dB above the noise - 30) / 20`. The last two features are the remaining
    fractions of the payload and of the deadline. For the `partial` view this is AMARL Eq. 10.
    """
    _, link_count, drop_count = view.sensed_lin.shape
    if plugin:
        return call_plugin("view", plugin, view, (link_count, None, drop_count))
    powers_lin = [view.sensed_lin]
    if isinstance(view, LocalView):
        gains_lin = view.own_gain_lin, view.bs_gain_lin, view.incoming_gain_lin
        powers_lin += [1 + view.levels_mw[0] * x.reshape(-1, *view.load.shape) for x in gains_lin]
        powers_lin.append(1 + view.uplink_lin)
    if isinstance(view, FullView):
        powers_lin.append(1 + jnp.repeat(view.v2i_signal_lin[:, None], link_count, axis=1))
    rows = [(to_db(power_lin) - 30) / 20 for power_lin in powers_lin]
    rows += [view.load[None], jnp.broadcast_to(view.time_left, (1, link_count, drop_count))]
    return jnp.concatenate(rows).swapaxes(0, 1)


def feature_count(scenario: Scenario, view: ViewName | None = None) -> int:
    """Return the number of features of one link, which is a network's input size.

    Args:
        scenario: The settings. A `view` plugin that they name is taken into account.
        view: The observation level. It defaults to the scenario's.
    """
    level, plugin = view or scenario.view, scenario.plugins.view
    features = jax.eval_shape(lambda: compute_features(make_dummy_view(scenario, level), plugin))
    return features.shape[1]


def add_input_noise(
    values: Inputs, level_db: float | str, noise: CounterRng, exact: Any = None
) -> Inputs:
    """Add Gaussian noise whose power is `level_db` (or `off`) relative to each value's square.

    `exact` is the index of the values that a link knows without measuring. They get no noise.
    """
    if isinstance(level_db, str):
        return values
    link_count, width, _ = values.shape
    normal = noise.normal(jnp.arange(link_count * width).reshape(link_count, width, 1))
    if exact is not None:
        normal = normal.at[exact].set(0.0)
    return values * (1 + from_db(level_db / 2) * normal)


def compute_noisy_features(
    view: PartialView, plugin: str, noise_db: float | str, noise: CounterRng
) -> Inputs:
    """Return `compute_features(view, plugin)` with `add_input_noise` on the measured features."""
    exact = None if plugin else PAYLOAD_AND_TIME_FEATURES
    return add_input_noise(compute_features(view, plugin), noise_db, noise, exact)
