"""The network that each link runs. It has one hidden vector per band, and shares all weights."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from v2xlab.algorithms.v2xnet.features import BAND_FEATURE_COUNTS, LINK_FEATURE_COUNTS
from v2xlab.algorithms.v2xnet.settings import V2XNetSettings
from v2xlab.core.reductions import sum_by_group, sum_leading_axis, sum_mapped_rows
from v2xlab.networks.layers import DeepSetLayer, Linear, pool_mean, quantise_uniformly

Hidden = Float[Array, "width band link batch"]

_PATH_FEATURE_COUNTS = {"partial": 0, "local": 3}
_REWARD_FEATURE_COUNT = 3
_SILENT_BACKOFF_DB = 60.0


class Inputs(NamedTuple):
    """Everything that the decisions of one slot depend on."""

    per_band: Float[Array, "feature band link batch"]
    per_link: Float[Array, "feature link batch"]
    neighbours: Int[Array, "neighbour link batch"]
    is_received: Bool[Array, "neighbour link batch"]
    paths: Float[Array, "neighbour feature band link batch"]
    """The link's own observation of the path from each neighbour."""
    is_delayed: Bool[Array, " batch"]
    delayed_messages: Float[Array, "round value band link batch"]
    """The older messages that replace this slot's, where `is_delayed`."""
    power_basis: Float[Array, "level basis batch"]


class MessageRound(eqx.Module):
    """Each link broadcasts a few values for each band, and attends to the messages it receives."""

    message_encoder: Linear
    query: Linear | None
    message_decoder: Linear
    update: DeepSetLayer
    bits: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)

    def __init__(self, settings: V2XNetSettings, view: str, key: PRNGKeyArray) -> None:
        keys, width = jax.random.split(key, 4), settings.width
        self.bits, self.heads = settings.message_bits, settings.heads if settings.attention else 1
        query_width = self.heads * (2 * settings.message_values + _PATH_FEATURE_COUNTS[view] + 1)
        self.message_encoder = Linear(width, settings.message_values, keys[0], 0.5)
        self.query = Linear(width, query_width, keys[1], 0.3) if settings.attention else None
        self.message_decoder = Linear(query_width + 1, width, keys[2])
        self.update = DeepSetLayer(width, keys[3])

    def encode_message(self, hidden: Hidden) -> Float[Array, "value band link batch"]:
        """Return each link's quantised message."""
        return quantise_uniformly(jnp.tanh(self.message_encoder(hidden)), self.bits)

    def __call__(self, hidden: Hidden, messages: Array, inputs: Inputs) -> Hidden:
        """Update `hidden` from received `messages`, `[neighbour, value, band, link, batch]`."""
        if not len(messages):
            return self.update(hidden, self.message_decoder.bias[:, None, None, None])
        band_mean = jnp.broadcast_to(jax.vmap(pool_mean)(messages), messages.shape)
        values = jnp.concatenate([messages, band_mean, inputs.paths], axis=1)
        mask = jnp.broadcast_to(inputs.is_received[:, None], values[:, 0].shape).astype(jnp.float32)

        def attend(query: Array | None) -> Array:
            weights = mask
            if query is not None:
                scores = query[0] + sum_weighted_rows(query[1:], values.swapaxes(0, 1))
                weights *= jnp.exp(8 * jnp.tanh(scores / 8))
            # The 1 is the weight of attending to no neighbour. The normaliser is a feature too,
            # because it measures the number and the relevance of the neighbours.
            normaliser = 1 + sum_leading_axis(weights)
            mean = sum_weighted_rows(weights / normaliser, values)
            return jnp.concatenate([mean, jnp.log(normaliser)[None] / 2])

        queries = jnp.split(self.query(hidden), self.heads) if self.query else [None]
        is_delayed = jnp.broadcast_to(inputs.is_delayed, (1, *hidden.shape[1:]))
        attended = jnp.concatenate([*map(attend, queries), is_delayed])
        return self.update(hidden, 2 * self.message_decoder(attended))


class Actor(eqx.Module):
    """It is equivariant under permutations of the links and of the bands."""

    band_input: Linear
    link_input: Linear
    input_block: DeepSetLayer
    rounds: list[MessageRound]
    output_block: DeepSetLayer
    head: Linear

    def __init__(self, settings: V2XNetSettings, view: str, key: PRNGKeyArray) -> None:
        keys, width = jax.random.split(key, 5 + settings.message_rounds), settings.width
        self.band_input = Linear(BAND_FEATURE_COUNTS[view], width, keys[0])
        link_feature_count = LINK_FEATURE_COUNTS[view] + _REWARD_FEATURE_COUNT
        self.link_input = Linear(link_feature_count, width, keys[1], 0.5)
        self.input_block, self.output_block = (DeepSetLayer(width, x) for x in keys[2:4])
        self.head = Linear(width, 4, keys[4], 0.01)
        self.rounds = [MessageRound(settings, view, round_key) for round_key in keys[5:]]

    def __call__(self, inputs: Inputs) -> tuple[Float[Array, "action link batch"], Array]:
        """Return the logits, and the sent messages, `[round, value, band, link, batch]`."""
        embedding = self.band_input(inputs.per_band) + self.link_input(inputs.per_link)[:, None]
        hidden, sent = self.input_block(jax.nn.relu(embedding)), []
        for message_round, delayed in zip(self.rounds, inputs.delayed_messages, strict=True):
            sent.append(message_round.encode_message(hidden))
            arriving = jnp.where(inputs.is_delayed, delayed, sent[-1])
            hidden = message_round(hidden, gather_neighbours(arriving, inputs.neighbours), inputs)
        basis = inputs.power_basis.swapaxes(0, 1)[:, :, None, None]
        logits = sum_mapped_rows(jnp.multiply, basis, self.head(self.output_block(hidden)))
        return logits.reshape(-1, *hidden.shape[2:]), jnp.stack(sent)


def compute_power_basis(levels_mw: Float[Array, " level"]) -> Float[Array, "level basis"]:
    """Return a quadratic basis in the back-off, plus an indicator of silence, for any levels."""
    backoff_db = -10 / math.log(10) * jnp.log(jnp.maximum(levels_mw / levels_mw[0], 1e-20))
    sends, x = backoff_db < _SILENT_BACKOFF_DB, 2.5 * (1 - jnp.exp(-backoff_db / 10))
    return jnp.stack([sends, sends * x, sends * x * (2 - x), ~sends], axis=1)


# JAX's own gradients of the next two functions pad and transpose, which takes half of an update's
# time on a CPU. The custom gradients are sums of the same kind as the functions.
@jax.custom_vjp
def sum_weighted_rows(
    weights: Float[Array, "row ..."], values: Float[Array, "row column ..."]
) -> Float[Array, "column ..."]:
    """Return the sum over rows of `weights` times `values`."""
    return sum_mapped_rows(jnp.multiply, weights, values)


@jax.custom_vjp
def gather_neighbours(
    values: Float[Array, "... link batch"], neighbours: Int[Array, "neighbour link batch"]
) -> Float[Array, "neighbour ... link batch"]:
    """Return, for each link, the `values` of each of its neighbours."""
    return jnp.moveaxis(values[..., neighbours, jnp.arange(values.shape[-1])], -3, 0)


def _transpose_weighted_sum(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, ...]:
    weights, values = residuals

    # A loop, because XLA would recompute a fused cotangent for each row that reads it.
    def add_column(column: Array, total: Array) -> Array:
        return total + cotangent[column] * values[:, column]

    total = jax.lax.fori_loop(0, len(cotangent), add_column, jnp.zeros_like(weights))
    return total, weights[:, None] * cotangent


def _scatter_to_neighbours(neighbours: Array, cotangents: Array) -> tuple[Array, None]:
    def add_neighbour(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        cotangent, neighbour = pair
        scattered = sum_by_group(jnp.moveaxis(cotangent, -2, 0), neighbour, len(neighbour))
        return total + jnp.moveaxis(scattered, 0, -2), None

    return jax.lax.scan(add_neighbour, jnp.zeros(cotangents.shape[1:]), (cotangents, neighbours))


sum_weighted_rows.defvjp(lambda *x: (sum_weighted_rows(*x), x), _transpose_weighted_sum)
gather_neighbours.defvjp(lambda *x: (gather_neighbours(*x), x[1]), _scatter_to_neighbours)
