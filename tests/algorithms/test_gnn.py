import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import load_scenario
from v2xlab.algorithms.gnn import GnnRl
from v2xlab.algorithms.paper_features import standardise_observation
from v2xlab.algorithms.settings import DQNSettings
from v2xlab.config.priority import Feedback
from v2xlab.envs.factory import make_environment


@pytest.fixture(scope="module")
def forward_pass(keys):
    scenario = load_scenario("paper-priority")

    @eqx.filter_jit
    def evaluate_network(env):
        network = GnnRl(DQNSettings(hidden=(8,))).init_network(
            scenario, jax.random.key(0, impl="rbg")
        )
        network = jax.tree.map(
            lambda x: x + 0.1 * jnp.cos(jnp.arange(x.size)).reshape(x.shape), network
        )
        drop = env.create_drops(keys(5))
        view = env.observe(env.init_state(drop), "local")
        inputs = network.inputs(view, Feedback(), keys(5))
        return network, drop.roles.rx, view, inputs, network(inputs)

    return jax.device_get(evaluate_network(make_environment(scenario)))


def test_edges_are_the_mean_loss_from_the_vehicles_outside_the_link(forward_pass):
    _, rx, view, inputs, _ = forward_pass
    loss_db = 111 - 10 * np.log10(view.incoming_gain_lin)
    for link, drop in np.ndindex(4, 5):
        outside = [tx for tx in range(4) if tx not in (link, rx[link, drop])]
        expected = (loss_db[:, outside, link, drop].mean(axis=1) - 80) / 60
        np.testing.assert_allclose(inputs[link, :4, drop], expected, atol=1e-4)
        assert list(np.nonzero(inputs[link, 13:, drop])[0]) == outside


def test_values_follow_from_three_rounds_of_messages(forward_pass):
    network, rx, _, inputs, values = forward_pass
    observed = np.asarray(
        standardise_observation(("v2v_gain", "v2v_gain", "bs_gain"), inputs[:, :13])
    )

    def apply_layer(stack, index, link, *parts):
        return np.concatenate(parts) @ stack.weights[index][link] + stack.biases[index][link, 0]

    for drop in range(5):
        context = [[]] * 4
        for index, stack in enumerate(network.rounds):
            state = [apply_layer(stack, 0, i, observed[i, :, drop], *context[i]) for i in range(4)]
            state = np.maximum(state, 0) if index < 2 else np.array(state)
            context = [[state[i], np.delete(state, [i, rx[i, drop]], 0).sum(0)] for i in range(4)]
        for i in range(4):
            hidden = np.maximum(
                apply_layer(network.heads, 0, i, observed[i, 4:, drop], *context[i]), 0
            )
            expected = apply_layer(network.heads, 1, i, hidden)
            np.testing.assert_allclose(values[i, :, drop], expected, rtol=1e-3, atol=1e-3)
