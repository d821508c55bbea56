import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from v2xlab import InputError
from v2xlab.training.checkpoints import load_tree, save_tree


def make_state(seed):
    network = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(seed))  # It has functions as leaves.
    return {
        "network": network,
        "optimiser": optax.adamw(optax.constant_schedule(1.0)).init(
            eqx.filter(network, eqx.is_array)
        ),
        "keys": [jax.random.key(seed), jax.random.split(jax.random.key(seed, impl="rbg"), 3)],
        "other": (
            None,
            "name",
            jnp.full((2, 2), seed, jnp.bfloat16),
            jnp.zeros((0, 2)),
            jnp.bool_(seed),
        ),
        "a.b": jnp.int32(seed),
        "a": {"b": jnp.int32(seed + 1)},
    }


def test_any_pytree_is_restored_from_its_layout(tmp_path):
    state = make_state(1)
    save_tree(tmp_path / "state", state, {"episode": 3})
    restored, metadata = load_tree(tmp_path / "state", eqx.filter_eval_shape(make_state, 0))
    assert eqx.tree_equal(restored, state)
    assert metadata == {"episode": 3}


def test_a_key_of_another_generator_is_refused(tmp_path):
    save_tree(tmp_path / "state", [jax.random.key(0)], {"episode": 0})
    with pytest.raises(InputError, match="do not fit"):
        load_tree(tmp_path / "state", [jax.random.key(0, impl="rbg")])


@pytest.mark.parametrize("name", ["hypernetwork", "hyper"])
def test_a_legacy_key_is_migrated_unless_the_layout_has_it(name, tmp_path):
    save_tree(tmp_path / "state", {"hyper": {"layers": [np.ones(2, "f")]}}, {"episode": 0})
    restored, _ = load_tree(tmp_path / "state", {name: {"layers": [np.zeros(2, "f")]}})
    assert restored[name]["layers"][0].tolist() == [1, 1]
