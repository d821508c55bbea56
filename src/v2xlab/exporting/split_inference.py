"""Split inference: a base-station scheme as one encoder for each vehicle, and a decoder."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from v2xlab.algorithms.base import has_override
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS
from v2xlab.config.loading import Overrides, load_scenario
from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.core.jit import jit_filtered, use_float32
from v2xlab.core.units import from_db
from v2xlab.envs.traced import to_traced_scenario
from v2xlab.phy.sinr import compute_noise_dbm, compute_v2i_gain_lin, compute_v2v_gain_lin
from v2xlab.training.runs import Run, open_run


@dataclass(frozen=True)
class VehicleHalf:
    """One link's encoder. It holds no other weights."""

    _encoder: Callable[..., Array] = dataclasses.field(repr=False)
    _scenario: Scenario = dataclasses.field(repr=False)

    @use_float32
    def __call__(
        self, *, interference_dbm: ArrayLike, loss_to_bs_db: ArrayLike, own_loss_db: ArrayLike
    ) -> NDArray:
        """Encode the link's measurements on each band.

        Args:
            interference_dbm: Interference plus noise at the receiver, `[..., band]`.
            loss_to_bs_db: The positive loss to the base station, without antenna gains, likewise.
            own_loss_db: The positive loss to the link's receiver, without antenna gains, likewise.

        Returns:
            The feedback, `[..., value]`.
        """
        band_count = self._scenario.spectrum.bands
        arguments = {
            "interference_dbm": interference_dbm,
            "loss_to_bs_db": loss_to_bs_db,
            "own_loss_db": own_loss_db,
        }
        arrays = [_to_checked_array(name, x, band_count) for name, x in arguments.items()]
        if len(shapes := {x.shape for x in arrays}) > 1:
            raise InputError(f"{', '.join(arguments)} must have the same shape; got {shapes}.")
        if (lowest_db := np.min(arrays[1:], initial=0)) < 0:
            raise InputError(f"Losses must be positive dB; got {lowest_db:g}, probably a gain.")
        measurements = np.stack(arrays).reshape(len(arrays), -1, band_count)
        feedback = np.asarray(_encode(self._encoder, self._scenario, measurements))
        return feedback.reshape(*arrays[0].shape[:-1], feedback.shape[-1])


@dataclass(frozen=True)
class StationHalf:
    """The base station's network. Its only input is the feedback."""

    _decoder: Callable[[Array], Array] = dataclasses.field(repr=False)
    _link_count: int
    _value_count: int

    @use_float32
    def __call__(self, feedback: ArrayLike) -> NDArray:
        """Return each link's band `[link, ...]`, from `feedback`, `[link, ..., value]`."""
        values, links = _to_checked_array("feedback", feedback, self._value_count), self._link_count
        if values.ndim < 2 or len(values) != links:
            raise InputError(
                f"feedback must hold {links} links on its first axis; got {values.shape}."
            )
        bands = _decode(self._decoder, values.reshape(links, -1, self._value_count))
        return np.asarray(bands).reshape(values.shape[:-1])


class Halves(NamedTuple):
    """The result of `halves`."""

    vehicles: list[VehicleHalf]
    """The encoder of each link."""
    station: StationHalf
    """The base station's network."""


@use_float32
def halves(run: str | Path | Run, *, overrides: Overrides = None) -> Halves:
    """Split a trained base-station scheme for split inference. The parts add no noise.

    Args:
        run: A run, or its directory, of an algorithm that defines `Algorithm.split_network`.
        overrides: Scenario settings, such as `feedback.bits` or other radios than the run's.

    Returns:
        The vehicles' encoders and the base station's network, as callables on NumPy arrays.
    """
    run = run if isinstance(run, Run) else open_run(run)
    scenario = load_scenario(run.scenario, overrides)
    run.run_config.require_compatible(str(run.path), scenario)
    if not (parts := run.run_config.build_algorithm().split_network(run.network, scenario)):
        names = [k for k, x in BUILTIN_ALGORITHMS.items() if has_override(x, "split_network")]
        raise InputError(
            f"{run.path} holds {run.run_config.algorithm}, which does not support split inference. "
            f"These algorithms do: {', '.join(names)}."
        )
    vehicles = [VehicleHalf(encoder, to_traced_scenario(scenario)) for encoder in parts.encoders]
    return Halves(vehicles, StationHalf(parts.decoder, len(vehicles), parts.value_count))


def _to_checked_array(name: str, values: Any, width: int) -> NDArray:
    try:
        array = np.asarray(values, np.float32)
    except (ValueError, TypeError):
        raise InputError(f"{name} must be an array of numbers.") from None
    if array.shape[-1:] != (width,):
        raise InputError(f"{name} must end in an axis of {width}, but is shaped {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds a value that is not finite.")
    return array


@jit_filtered
def _encode(encoder: Callable[..., Array], scenario: Scenario, measurements: NDArray) -> Array:
    interference_dbm, loss_to_bs_db, own_loss_db = jnp.swapaxes(measurements, 1, 2)[:, :, None]
    return encoder(
        from_db(scenario.power.v2v_max_dbm),
        from_db(interference_dbm - compute_noise_dbm(scenario)),
        compute_v2i_gain_lin(scenario, loss_to_bs_db),
        compute_v2v_gain_lin(scenario, own_loss_db, jnp.array(False)),
    ).T


@jit_filtered
def _decode(decoder: Callable[[Array], Array], feedback: NDArray) -> Array:
    return decoder(jnp.swapaxes(feedback, 1, 2))
