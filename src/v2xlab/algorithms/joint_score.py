"""A score for joint actions that a local search can maximise in time linear in the links."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from v2xlab.core.reductions import (
    argmax,
    make_index_column,
    sum_leading_axis,
    sum_mapped_rows,
    take_along_leading_axis,
)

# A positive term attracts links to one band, which spares the other uplinks. A negative one repels.
_SIGNS = np.array([1.0, -1.0, -1.0], np.float32)
INTERACTION_TERM_COUNT = len(_SIGNS)
_SWEEP_COUNT = 2


class JointScore(NamedTuple):
    """The sum of the links' unary terms, plus signed squares of each band's summed interactions."""

    unary_terms: Float[Array, "level band link batch"]
    interaction_terms: Float[Array, "term level band link batch"]

    def __call__(self, actions: Int[Array, "candidate link #batch"]) -> Array:
        """Return the score of each joint action, `[candidate, batch]`."""
        levels, bands, _, _ = self.unary_terms.shape
        action_index = jnp.arange(levels * bands).reshape(levels, bands, 1, 1, 1)
        one_hot = (action_index == actions).astype(jnp.float32)
        sums = jnp.einsum("pbcl...,tpbl...->btc...", one_hot, self.interaction_terms)
        unary = jnp.einsum("pbcl...,pbl...->c...", one_hot, self.unary_terms)
        return unary + sum_mapped_rows(_sum_signed_powers, sums)

    def search(self) -> Int[Array, "link batch"]:
        """Return the best joint action that coordinate ascent over the links finds.

        There is one start for each band, with all links on it, and one with no link assigned.
        """
        _, bands, links, batch = self.unary_terms.shape
        # [band, start, batch]
        is_start_band = (make_index_column(bands) == jnp.arange(bands + 1))[..., None]
        # Each link's contribution to the sums, [link, term, band, start, batch].
        parts = jnp.moveaxis(self.interaction_terms[:, 0], 2, 0)[:, :, :, None] * is_start_band

        def update_link(iteration: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            actions, parts, sums = state
            link = iteration % links
            others, own = sums - parts[link], self.interaction_terms[..., link, None, :]
            interaction = _sum_signed_powers(own * (own + 2 * others[:, None]), 1)
            increase = self.unary_terms[..., link, None, :] + interaction
            action = argmax(increase.reshape(-1, bands + 1, batch))
            one_hot = jnp.arange(increase.size // action.size).reshape(-1, bands, 1, 1) == action
            part = sum_leading_axis((own * one_hot).swapaxes(0, 1))
            return actions.at[:, link].set(action), parts.at[link].set(part), others + part

        start = (jnp.zeros((bands + 1, links, batch), jnp.int32), parts, sum_leading_axis(parts))
        actions, _, sums = jax.lax.fori_loop(0, _SWEEP_COUNT * links, update_link, start)
        unary = take_along_leading_axis(self.unary_terms.reshape(-1, 1, links, batch), actions)
        score = sum_leading_axis(unary.swapaxes(0, 1)) + sum_leading_axis(_sum_signed_powers(sums))
        return take_along_leading_axis(actions, argmax(score))


def _sum_signed_powers(values: Float[Array, "term ..."], power: int = 2) -> Array:
    return sum_mapped_rows(lambda sign, value: sign * value**power, jnp.asarray(_SIGNS), values)
