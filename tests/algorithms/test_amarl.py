import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import evaluate
from v2xlab.training.api import make_run_config
from v2xlab.training.loop import TrainingLoop
from v2xlab.training.report_tables import build_report_tables


def make_network(name, links=4):
    """All weights are random, although some are initialised to zero."""
    layout = make_run_config(
        name, "paper-amarl", {"links.count": links}, 0, None
    ).infer_network_layout()
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: jnp.asarray(rng.normal(0, 0.3, leaf.shape)), layout)


@pytest.mark.parametrize("name", ["amarl", "amarl-no-attention"])
def test_values_follow_equations_15_to_17(name):
    net, states = make_network(name), np.random.default_rng(1).normal(size=(4, 6))
    assert [w.shape[1:] for w in net.heads.weights] == [(6, 250), (250, 180), (180, 100), (100, 20)]
    values = net(states[..., None])[..., 0]
    for link in range(4):
        others = np.delete(states, link, axis=0)
        scores = np.exp((others @ net.key) @ (states[link] @ net.query) / np.sqrt(6))
        weights = scores / scores.sum() if name == "amarl" else np.full(3, 1 / 3)
        x = states[link] + weights @ (others @ net.value)
        for layer, (weight, bias) in enumerate(
            zip(net.heads.weights, net.heads.biases, strict=True)
        ):
            x = (np.maximum(x, 0) if layer else x) @ weight[link] + bias[link, 0]
        np.testing.assert_allclose(values[link], x, rtol=1e-3, atol=1e-2)


def test_attention_adds_nothing_for_a_single_link():
    net, inputs = make_network("amarl", links=1), jnp.ones((1, 6, 2))
    np.testing.assert_array_equal(net(inputs), net.heads(inputs))
    gradient = jax.grad(lambda net: net(inputs).sum())(net)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_attention_is_trained_end_to_end(run):
    start = TrainingLoop(run.run_config).init_state().learner.network
    for name in ("query", "key", "value"):
        change = abs(getattr(run.network, name) - getattr(start, name)).max()
        assert 0 < change < 0.5


def test_the_report_tables_hold_normalised_attention_weights(run):
    tables = build_report_tables(
        run, evaluate("random", run.scenario, drops=8, progress=False), "x"
    )
    by_pair, by_load = tables["attention"], tables["attention_by_load"]
    assert (by_pair["link"] != by_pair["other"]).all()
    np.testing.assert_allclose(by_pair.groupby("link")["weight"].sum(), np.ones(4), rtol=1e-5)
    assert list(by_load)[:4] == ["load_up_to", "mean", "low", "high"]
    assert by_load["mean"].iloc[-1] == pytest.approx(1 / 3, abs=0.1)
