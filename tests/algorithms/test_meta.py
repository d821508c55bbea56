import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from v2xlab import InputError, load_scenario, train
from v2xlab.algorithms.meta.policy import HybridNetwork, Transitions
from v2xlab.algorithms.meta.settings import MetaSettings
from v2xlab.training.policy_sources import prepare_policy

SETTINGS = MetaSettings(parallel_episodes=8, inner_rate=0.3)
BEST_POWER = 0.7
STATE = jnp.ones((1, 1))


def sample_bandit(best_band, key, shape):
    """Return one-slot episodes, whose state does not show which of two bands is rewarded."""
    band_key, power_key = jax.random.split(key)
    band, power = jax.random.randint(band_key, shape, 0, 2), jax.random.uniform(power_key, shape)
    reward = 0.1 * (band == best_band) - 4 * (power - BEST_POWER) ** 2
    state = jnp.ones((*shape[:-1], 1, shape[-1]))
    return Transitions(state, band, power, reward, state, jnp.ones(shape, bool))


def select_action(networks):
    band = networks.band_values(STATE).argmax(axis=0)
    return band[0], networks.compute_power(STATE, band)[0]


@pytest.fixture(scope="module")
def outcomes():
    """For each of the two tasks: the band and power before adapting, and after."""
    optimiser, tasks = optax.adam(optax.linear_schedule(0.02, 0, 1500)), jnp.arange(2)

    def update(carry, key):
        def compute_loss(networks, task):
            support, query = (sample_bandit(task, key, shape) for shape in ((1, 64), (64,)))
            return networks.compute_meta_loss(networks, support, query, SETTINGS)

        gradient = jax.grad(lambda x: jax.vmap(compute_loss, (None, 0))(x, tasks).mean())(carry[0])
        change, state = optimiser.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    @jax.jit
    def run(key):
        start = HybridNetwork(1, 2, (32,), key)
        (trained, _), _ = jax.lax.scan(
            update, (start, optimiser.init(start)), jax.random.split(key, 1500)
        )

        def adapt(task):
            fresh = sample_bandit(task, jax.random.fold_in(key, 1), (4, 8192))
            return select_action(trained), select_action(trained.adapt(trained, fresh, SETTINGS))

        return jax.vmap(adapt)(tasks)

    return jax.device_get(run(jax.random.key(0, impl="rbg")))


def test_a_few_steps_of_adaptation_find_each_tasks_band(outcomes):
    (before, _), (after, _) = outcomes
    assert before[0] == before[1]
    assert list(after) == [0, 1]


def test_the_actor_finds_an_interior_power(outcomes):
    assert outcomes[0][1] == pytest.approx([BEST_POWER] * 2, abs=0.07)


def test_a_trained_run_adapts_to_the_evaluation_scenario(tmp_path):
    overrides = {
        "links.count": 2,
        "links.uplink_vehicles": "separate",
        "spectrum.bands": 2,
        "traffic.deadline_ms": 10,
        "traffic.payload_bytes": 300,
        "train.episodes": 96,
        "train.hidden": [8],
        "train.validation_drops": 8,
    }
    run = train("meta-rl", "paper-liang", out=tmp_path, overrides=overrides, progress=False)
    weights = run.network
    assert not eqx.tree_equal(weights.target, weights.networks)

    def get_adapted_bias(payload_bytes):
        policy, notes = prepare_policy(
            load_scenario(run.scenario, {"traffic.payload_bytes": payload_bytes}), run
        )
        assert bool(notes) == (payload_bytes > 900)
        return np.asarray(policy.networks.band_values.layers[-1].bias)

    np.testing.assert_array_equal(get_adapted_bias(300), get_adapted_bias(300))
    assert (get_adapted_bias(300) != weights.networks.band_values.layers[-1].bias).all()
    assert (get_adapted_bias(300) != get_adapted_bias(2000)).all()


def test_tasks_must_divide_a_round_evenly(tmp_path):
    with pytest.raises(InputError, match=r"multiple of 2 x train\.tasks = 6"):
        train("meta-rl", "paper-liang", out=tmp_path, overrides={"train.tasks": 3})
