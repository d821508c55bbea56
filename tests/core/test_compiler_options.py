import jax.numpy as jnp
import pytest

from v2xlab.core.jit import COMPILER_OPTIONS, jit_arrays, jit_filtered, select_supported_options


def test_only_unknown_options_and_invalid_values_are_dropped():
    supported = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    rejected = {"xla_removed_option": True, "xla_cpu_scheduler_type": "REMOVED_VALUE"}
    assert select_supported_options(supported | rejected) == supported


@pytest.mark.parametrize("jit", [jit_filtered, jit_arrays])
def test_a_function_compiles_after_xla_removes_an_option(monkeypatch, jit):
    monkeypatch.setitem(COMPILER_OPTIONS, "xla_removed_option", True)
    assert jit(lambda value: 2 * value)(jnp.float32(3)) == 6
