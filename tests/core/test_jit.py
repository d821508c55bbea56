import jax
import jax.numpy as jnp
import pytest

from v2xlab.core.jit import compile_program, disable_async_dispatch


@pytest.mark.parametrize("donate", [False, True])
def test_a_program_binds_all_arguments_but_the_last_pytree(donate):
    def scale(key, factor, state):
        return {key: factor * state[key]}

    shapes = {"value": jax.ShapeDtypeStruct((2,), jnp.float32)}
    program = compile_program(scale, "value", jnp.float32(3), shapes, donate=donate)
    state = {"value": jnp.ones(2)}
    assert program.run(state)["value"].tolist() == [3, 3]
    assert state["value"].is_deleted() == donate


def test_async_dispatch_is_not_changed_once_the_backend_exists(monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax.config, "update", lambda *_: pytest.fail("JAX was reconfigured."))
    disable_async_dispatch()
