from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from v2xlab.core import fingerprints
from v2xlab.core.fingerprints import mark_traced, track_call
from v2xlab.core.jit import use_float32


@pytest.fixture(autouse=True)
def global_clears(monkeypatch):
    """Record calls of `jax.clear_caches`, which would make every later test compile again."""
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(None))
    monkeypatch.setattr(fingerprints.eqx, "clear_caches", lambda: None)
    monkeypatch.setattr(fingerprints, "_latest_calls", {})
    monkeypatch.setattr(fingerprints, "_has_unscoped_plugin_trace", False)
    return calls


def make_plugin():
    """Return a list, and a jitted function that adds its only element."""
    offsets = [1.0]

    def add_offset(value):
        mark_traced("plugin")
        return value + offsets[0]

    return offsets, jax.jit(add_offset)


def test_changed_user_code_is_retraced_and_host_functions_are_not(global_clears):
    (offsets, plugin), host_traces = make_plugin(), []
    host_function = jax.jit(lambda: host_traces.append(None))

    @use_float32
    def evaluate():
        use_float32(track_call)("plugin", plugin, 0.0)  # The outer scope must follow.
        return float(plugin(0.0))

    assert evaluate() == 1
    host_function()
    offsets[0] = 2.0
    assert evaluate() == 2
    host_function()
    assert (len(host_traces), global_clears) == (1, [])


def test_an_open_scope_follows_a_change_that_another_thread_detected():
    offsets, plugin = make_plugin()

    @use_float32
    def evaluate_twice():
        track_call("plugin", plugin, 0.0)
        first = float(plugin(0.0))
        offsets[0] = 2.0
        with ThreadPoolExecutor(1) as pool:
            pool.submit(track_call, "plugin", plugin, 0.0).result()
        track_call("plugin", plugin, 0.0)
        return first, float(plugin(0.0))

    assert evaluate_twice() == (1, 2)


def test_jax_caches_are_cleared_only_if_the_host_traced_code_that_changed(global_clears):
    offsets, plugin = make_plugin()
    track_call("plugin", plugin, 0.0)
    plugin(0.0)
    track_call("plugin", plugin, 0.0)
    assert not global_clears
    offsets[0] = 2.0
    track_call("plugin", plugin, 0.0)
    assert len(global_clears) == 1
