"""An `Environment`, compiled to be called from Python once per slot.

A slot takes a few microseconds, so the cost is that of passing each array to JAX and back. The
settings are therefore compiled in, a step takes only the arrays that it reads and returns only
those that it changes, and all that the caller receives is returned as one table.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from v2xlab.core.jit import jit_arrays, run_on_cpu
from v2xlab.core.random import CounterRng, Split
from v2xlab.envs.base import Environment

Leaves = Sequence[Array]
# XLA does not vectorise the computation of what it concatenates, so larger arrays stay separate.
_MAX_PACKED_SIZE = 256


class CompiledEnvironment:
    """Compiled functions of flat lists of arrays, for `drop_count` drops.

    The leaves of an episode are those of its drop source (the RNG and the trace), followed by those
    of its state. A step changes the *variable* leaves, and only reads the *constant* ones.

    The table is `[row, link, drop]`. Its rows are the features, the active mask, the team reward,
    the info's entries by sorted key and, unless all share the team reward, the agents' rewards.
    """

    def __init__(self, env: Environment, drop_count: int) -> None:
        self._env, self._drop_count = env, drop_count
        state, _ = jax.eval_shape(env.reset, jnp.arange(drop_count, dtype=jnp.uint32))
        self._shapes, self._tree = jax.tree.flatten((_get_source(env), state))
        actions = jax.ShapeDtypeStruct((drop_count, env.links), jnp.int32)

        trace_step = jax.make_jaxpr(self._step_leaves, return_shape=True)
        traced, (_, table) = trace_step(actions, self._shapes)
        inputs, outputs = traced.jaxpr.invars[1:], traced.jaxpr.outvars[:-1]
        is_variable = [x is not y for x, y in zip(inputs, outputs, strict=True)]
        is_read = dce_jaxpr(traced.jaxpr, [*is_variable, True])[1][1:]
        variable = [i for i, x in enumerate(is_variable) if x]
        constant = [i for i, x in enumerate(is_read) if x and not is_variable[i]]
        self._constant = _LeafPacker(self._shapes, constant)
        self._variable = _LeafPacker(self._shapes, variable)
        self._row_count = table.shape[0]

        self._compiled_reset, self._compiled_next_episode, self.global_state = (
            run_on_cpu(jit_arrays(x)) for x in (self._reset, self._next_episode, self._global_state)
        )
        shapes = [*self._constant.shapes, *self._variable.shapes]
        self.step = jit_arrays(self._step).lower(actions, *shapes).compile()
        """Maps `(actions, *constant, *variable)` to `(*variable, table)`."""

    @run_on_cpu
    def build_source(self, seed: int, split: Split) -> Leaves:
        """Return the leaves of the drop source."""
        return jax.tree.leaves((CounterRng.from_seed(seed, split), self._env.recording))

    def begin_episode(self, source: Leaves, first_drop: Any, previous: Leaves | None) -> tuple:
        """Return the initial leaves, the constant and the variable arrays, and the table.

        The episode continues the one whose initial leaves are `previous`, if they are given, and
        otherwise starts on new drops from the index `first_drop`.
        """
        if previous:
            state, buffers, table = self._compiled_next_episode(previous)
        else:
            state, buffers, table = self._compiled_reset(source, first_drop)
        initial = [*source, *state]
        constant = [buffers[0], *self._constant.select_separate(initial)]
        return initial, constant, [buffers[1], *self._variable.select_separate(initial)], table

    def restore_state(self, initial: Leaves, variable: Leaves) -> tuple[Environment, Any]:
        """Return the environment and its current state."""
        leaves = dict(enumerate(initial)) | self._variable.unpack_leaves(variable)
        return self._unflatten(list(leaves.values()))

    def _unflatten(self, leaves: Leaves) -> tuple[Environment, Any]:
        source, state = jax.tree.unflatten(self._tree, leaves)
        return eqx.tree_at(_get_source, self._env, source, is_leaf=lambda x: x is None), state

    def _step_leaves(self, actions: Array, leaves: Leaves) -> tuple[Leaves, Array]:
        env, state = self._unflatten(leaves)
        state, transition = env.step(state, actions.T)
        rows = [transition.active, transition.reward, *jax.tree.leaves(transition.info)]
        if transition.individual_rewards is not None:
            rows.append(transition.agent_rewards)
        table = _stack_table(transition.observation, rows)
        return jax.tree.leaves((_get_source(env), state)), table

    def _step(self, actions: Array, *arrays: Array) -> Leaves:
        constant_count, variable = len(self._constant.shapes), self._variable
        leaves = {i: jnp.zeros(x.shape, x.dtype) for i, x in enumerate(self._shapes)}
        leaves |= self._constant.unpack_leaves(arrays[:constant_count])
        leaves |= variable.unpack_leaves(arrays[constant_count:])
        updated, table = self._step_leaves(actions, list(leaves.values()))
        return [variable.pack_buffer(updated), *variable.select_separate(updated), table]

    def _reset(self, source: Leaves, first_drop: Array) -> tuple:
        env, _ = self._unflatten([*source, *self._shapes[len(source) :]])
        drops = first_drop + jnp.arange(self._drop_count, dtype=jnp.uint32)
        return self._pack_episode(env, *env.reset(drops))

    def _next_episode(self, initial: Leaves) -> tuple:
        env, state = self._unflatten(initial)
        return self._pack_episode(env, *env.next_episode(state))

    def _pack_episode(self, env: Environment, state: Any, observation: Array) -> tuple:
        """The drop source is not returned, because that would copy a trace."""
        # The compiled step accepts no weakly typed array.
        state_leaves = [jnp.asarray(x, x.dtype) for x in jax.tree.leaves(state)]
        leaves = [*jax.tree.leaves(_get_source(env)), *state_leaves]
        buffers = self._constant.pack_buffer(leaves), self._variable.pack_buffer(leaves)
        zero_rows = [jnp.zeros(())] * (self._row_count - observation.shape[1] - 1)
        return state_leaves, buffers, _stack_table(observation, [env.active(state), *zero_rows])

    def _global_state(self, initial: Leaves, variable: Leaves) -> Array:
        env, state = self.restore_state(initial, variable)
        return env.global_state(state)


def _get_source(env: Environment) -> tuple:
    return env.root, env.recording


def _stack_table(observation: Array, rows: Leaves) -> Array:
    """Keep the layout in which features are computed: NumPy transposes far faster than XLA."""
    rows = [jnp.broadcast_to(x, (1, *rows[0].shape)) for x in rows]
    return jnp.concatenate([observation.swapaxes(0, 1), *rows], dtype=jnp.float32)


class _LeafPacker:
    """Represents the leaves at `indices` as one uint32 buffer, followed by the unpacked leaves."""

    def __init__(self, shapes: Sequence[Any], indices: Sequence[int]) -> None:
        small = (i for i in indices if shapes[i].size <= _MAX_PACKED_SIZE)
        self._packed = {i: shapes[i] for i in small if shapes[i].dtype.itemsize == 4}
        self._separate = [i for i in indices if i not in self._packed]
        self._offsets = np.cumsum([0, *(x.size for x in self._packed.values())])
        separate = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.select_separate(shapes))
        self.shapes = [jax.ShapeDtypeStruct((self._offsets[-1],), jnp.uint32), *separate]

    def pack_buffer(self, leaves: Sequence[Array]) -> Array:
        words = (leaves[i].ravel().view(jnp.uint32) for i in self._packed)
        return jnp.concatenate([*words, jnp.zeros(0, jnp.uint32)])

    def select_separate(self, leaves: Sequence[Array]) -> list[Array]:
        return [leaves[i] for i in self._separate]

    def unpack_leaves(self, arrays: Sequence[Array]) -> dict[int, Array]:
        """Return the leaves by index, given the buffer and the separate leaves."""
        buffer, *separate = arrays
        return dict(zip(self._separate, separate, strict=True)) | {
            i: buffer[end - x.size : end].view(x.dtype).reshape(x.shape)
            for (i, x), end in zip(self._packed.items(), self._offsets[1:], strict=True)
        }
