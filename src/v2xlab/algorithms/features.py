"""Network inputs that several algorithms share."""

import enum

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import PerBand, sum_leading_axis
from v2xlab.core.units import to_db
from v2xlab.envs.features import Inputs, add_input_noise, compute_features, compute_noisy_features
from v2xlab.envs.views import FullView, LocalView, PartialView, make_dummy_view


class PolicyStream(enum.IntEnum):
    """The independent streams into which a learned policy folds a slot's generator."""

    INPUT_NOISE = 0
    EXPLORATION = 1
    POWER_NOISE = 2
    Q_INPUT_NOISE = 2**16
    """`QPolicy` explores with the unfolded generator, at indices below this one."""


class FeedbackStream(enum.IntEnum):
    """The streams of the input noise of a policy whose links send feedback to the base station."""

    FEATURES = 0
    FEEDBACK = 1


class FeatureExtractor(eqx.Module):
    """For a `Policy`: computes from a view the observation that `Environment.step` returns."""

    view: ViewName
    """The scenario's observation level, which the policy must request."""
    plugin: str
    """The scenario's `plugins.view`."""
    noise_db: float | str
    """The level of the feature noise, or `off`."""

    def __init__(self, scenario: Scenario) -> None:
        self.view, self.plugin = scenario.view, scenario.plugins.view
        self.noise_db = scenario.feedback.feature_noise_db

    def __call__(self, view: PartialView, noise: CounterRng) -> Inputs:
        """Return the features `[link, feature, drop]`, given the arguments of `Policy.__call__`."""
        return compute_noisy_features(view, self.plugin, self.noise_db, noise)


def list_received_powers_lin(view: PartialView) -> list[PerBand]:
    """Return the received powers. Other links' paths are summed, so their number is fixed."""
    powers_lin = [view.sensed_lin]
    if isinstance(view, LocalView):
        gains = (view.own_gain_lin, view.bs_gain_lin, view.from_others_lin)
        powers_lin += [1 + view.uplink_lin, *(1e-3 + view.levels_mw[0] * gain for gain in gains)]
    return powers_lin


def standardise_powers(powers_lin: list[PerBand]) -> list[Array]:
    """Return each power's deviations from its mean over bands, and that mean, both of order one."""
    rows = []
    for power_db in map(to_db, powers_lin):
        mean_db = sum_leading_axis(power_db)[None] / len(power_db)
        rows += [(power_db - mean_db) / 7, (mean_db - 35) / 20]
    return rows


def compute_exact_features(view: PartialView) -> list[Array]:
    """Return a link's one-hot index, and then its load, whether it is active, and its time left."""
    link_count, drop_count = view.load.shape
    one_hot = jnp.broadcast_to(jnp.eye(link_count)[..., None], (link_count, link_count, drop_count))
    return [one_hot, jnp.stack(jnp.broadcast_arrays(view.load, view.load > 0, view.time_left))]


def compute_team_inputs(
    view: PartialView, plugin: str, noise_db: float | str, rng: CounterRng
) -> Inputs:
    """Return the inputs `[link, feature, drop]` of the baselines whose links share one network."""
    if plugin:
        return add_input_noise(compute_features(view, plugin), noise_db, rng)
    powers_lin = list_received_powers_lin(view)
    if isinstance(view, FullView):
        powers_lin.append(1 + jnp.repeat(view.v2i_signal_lin[:, None], len(view.load), axis=1))
    inputs = jnp.concatenate([*standardise_powers(powers_lin), *compute_exact_features(view)])
    return add_input_noise(inputs.swapaxes(0, 1), noise_db, rng, jnp.s_[:, -3:])


def count_team_inputs(scenario: Scenario) -> int:
    """Return the length of the feature axis of `compute_team_inputs`."""

    def compute_inputs(rng: CounterRng) -> Inputs:
        view = make_dummy_view(scenario, scenario.view)
        return compute_team_inputs(view, scenario.plugins.view, "off", rng)

    return jax.eval_shape(compute_inputs, None).shape[1]
