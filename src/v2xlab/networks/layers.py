"""Neural network layers for arrays whose last axis is the batch."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from v2xlab.core.reductions import sum_leading_axis


class Linear(eqx.Module):
    """An affine map of the first axis. Its initial weights have variance `gain / inputs`."""

    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray, gain: float = 1.0) -> None:
        limit = math.sqrt(3 * gain / max(inputs, 1))
        self.weight = limit * jax.random.uniform(key, (outputs, inputs), minval=-1)
        self.bias = jnp.zeros(outputs)

    def __call__(self, x: Float[Array, "inputs ..."]) -> Float[Array, "outputs ..."]:
        flat = self.weight @ x.reshape(len(x), -1) + self.bias[:, None]
        return flat.reshape(len(flat), *x.shape[1:])


class MLP(eqx.Module):
    """A ReLU network from `[inputs, ...]` to `[outputs, ...]`, shared over the other axes.

    Args:
        widths: The number of inputs, the widths of the hidden layers, and the number of outputs.
        key: A PRNG key for the initial weights.
        last_gain: The variance of the output layer's initial weights, times its number of inputs.
    """

    layers: list[Linear]
    """The affine layers, from the input."""

    def __init__(self, widths: tuple[int, ...], key: PRNGKeyArray, last_gain: float = 0.01) -> None:
        gains = [*[2.0] * (len(widths) - 2), last_gain]
        keys = jax.random.split(key, len(gains))
        self.layers = list(map(Linear, widths, widths[1:], keys, gains))

    def __call__(self, x: Float[Array, "inputs ..."]) -> Float[Array, "outputs ..."]:
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer(x))
        return self.layers[-1](x)


class StackedMLP(eqx.Module):
    """A separate ReLU network for each agent, from `[agent, inputs, batch]` to its outputs.

    Args:
        agents: The number of networks. Each layer of all of them is one batched product.
        widths: The number of inputs, the widths of the hidden layers, and the number of outputs.
        key: A PRNG key for the initial weights.
        gain: The variance of a layer's initial weights, times its inputs. 2 is He initialisation.
        zero_output_layer: Whether the output layer starts at zero. Action values differ little, so
            random initial preferences would take long to unlearn.
    """

    weights: list[Float[Array, "agent inputs outputs"]]
    """The weights of each layer."""
    biases: list[Float[Array, "agent 1 outputs"]]
    """The biases of each layer."""

    def __init__(
        self,
        agents: int,
        widths: tuple[int, ...],
        key: PRNGKeyArray,
        *,
        gain: float = 1.0,
        zero_output_layer: bool = True,
    ) -> None:
        shapes = list(itertools.pairwise(widths))
        self.weights = [
            jax.random.uniform(layer_key, (agents, *shape), minval=-1)
            * math.sqrt(3 * gain / shape[0])
            for shape, layer_key in zip(shapes, jax.random.split(key, len(shapes)), strict=True)
        ]
        if zero_output_layer:
            self.weights[-1] = jnp.zeros_like(self.weights[-1])
        self.biases = [jnp.zeros((agents, 1, outputs)) for _, outputs in shapes]

    def __call__(self, inputs: Array) -> Float[Array, "agent outputs batch"]:
        x = inputs.swapaxes(1, 2)
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = jax.nn.relu(x @ weight + bias)
        return (x @ self.weights[-1] + self.biases[-1]).swapaxes(1, 2)


class DeepSetLayer(eqx.Module):
    """A residual layer of each element of a set, along the second axis, and of the set's mean."""

    own: Linear
    mean: Linear

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        self.own, self.mean = (Linear(width, width, x, 0.5) for x in jax.random.split(key))

    def __call__(self, x: Float[Array, "width element ..."], bias: Array | float = 0.0) -> Array:
        return x + jax.nn.relu(self.own(x) + self.mean(pool_mean(x)) + bias)


def pool_mean(x: Float[Array, "feature element ..."]) -> Float[Array, "feature 1 ..."]:
    """Return the mean over the second axis."""
    return sum_leading_axis(x.swapaxes(0, 1))[:, None] / x.shape[1]


def quantise_uniformly(values: Array, bits: int) -> Array:
    """Round to the nearest of `2**bits` levels from -1 to 1, with a straight-through gradient."""
    scale = (2**bits - 1) / 2
    detached = jax.lax.stop_gradient(values)
    return jnp.round((detached + 1) * scale) / scale - 1 + (values - detached)
