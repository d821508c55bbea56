"""Vehicles that replay a trace. Positions are in metres from the trace's south-west corner."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import make_index_column
from v2xlab.mobility.buildings import Buildings
from v2xlab.mobility.road import Positions, Road
from v2xlab.mobility.traces.segments import Segments

_SCENE_STREAM, _SCENE_DRAW_INDEX = 0, 0


class Recording(eqx.Module):
    """One time split of a trace, on the device. A scene is a start time and a base station."""

    segments: Segments
    """The trajectories. The last segment is padding, whose vehicle is never present."""
    scene_ms: Int[Array, " scene"]
    """The start time of each scene, since the first position of the trace."""
    scene_station_m: Float[Array, "2 scene"]
    """The position of each scene's base station."""
    scene_segments: Int[Array, "scene vehicle"]
    """Each nearby vehicle's segment at the start time, or its first segment if it enters later."""
    scene_count: Int[Array, ""]
    """The number of valid scenes. The others are padding, so that all traces have equal shapes."""
    buildings: Buildings | None
    """The buildings that determine LOS, if `trace.buildings` is set."""


class TraceFleet(eqx.Module):
    """The state of the vehicles on a trace."""

    segment: Int[Array, "vehicle drop"]
    """The index of each vehicle's current segment."""
    scene: Int[Array, " drop"]
    """The index of each drop's scene."""
    elapsed_s: Float[Array, " drop"]
    """The time since the start of the scene."""
    pose: Float[Array, "4 vehicle drop"]
    """x and y in metres, and the unit vector of the heading."""
    speed_mps: Float[Array, "vehicle drop"]
    """The speed on the current segment."""
    is_present: Bool[Array, "vehicle drop"]
    """Whether the trace contains the vehicle at this time."""


class TraceRoad(Road):
    """The mobility model that interpolates a trace linearly."""

    scenario: Scenario
    """The settings."""
    recording: Recording
    """The time split that the drops come from."""

    def create_fleet(self, vehicle_count: int, rng: CounterRng) -> TraceFleet:
        """Return a random scene's vehicles: those in the cell shuffled, then others by distance."""
        scene = rng.fold(_SCENE_STREAM).integer(_SCENE_DRAW_INDEX, self.recording.scene_count)
        segment = self.recording.scene_segments[scene].T
        nearby = self._interpolate(segment, scene, jnp.zeros(scene.shape))
        radius_m = self.scenario.links.cell_radius_m
        distance_m = self.compute_distance_m(nearby.pose, self.get_station_m(nearby))
        random_rank = rng.uniform(make_index_column(len(segment)))
        rank = jnp.where(distance_m > radius_m, distance_m / radius_m, random_rank)
        rank = jnp.where(segment == len(self.recording.segments.is_last) - 1, jnp.inf, rank)
        _, segment = jax.lax.sort_key_val(rank, segment, dimension=0)
        return self._interpolate(segment[:vehicle_count], scene, nearby.elapsed_s)

    def advance_fleet(self, fleet: TraceFleet, duration_s: Any, rng: CounterRng) -> TraceFleet:
        segments, elapsed_s = self.recording.segments, fleet.elapsed_s + duration_s
        start_ms = self.recording.scene_ms[fleet.scene]

        def has_ended(index: Array) -> Array:
            return ~segments.is_last[index] & (segments.end_ms[index] - start_ms < 1000 * elapsed_s)

        segment = jax.lax.while_loop(
            lambda index: has_ended(index).any(), lambda x: x + has_ended(x), fleet.segment
        )
        return self._interpolate(segment, fleet.scene, elapsed_s)

    def get_positions_m(self, fleet: TraceFleet) -> Array:
        return fleet.pose

    def get_presence_mask(self, fleet: TraceFleet) -> Array:
        return fleet.is_present

    def get_station_m(self, fleet: TraceFleet) -> Array:
        return self.recording.scene_station_m[:, fleet.scene]

    def compute_legs_m(self, start: Positions, end: Positions) -> tuple[Array, Array]:
        """Estimate the legs from the headings, because a trace does not locate the corners."""
        along_m, across_m = _project_on_heading_m(start, end)
        # Vehicles abreast on parallel streets must first reach a cross street. The block is
        # assumed to be square.
        along_m = jnp.maximum(along_m, across_m)
        if self.recording.buildings:
            # Without this bound, a building directly ahead would add no loss.
            across_m = jnp.maximum(across_m, self.scenario.mobility.street_width_m)
        return along_m, across_m

    def is_los(self, start: Positions, end: Positions) -> Array:
        """Return LOS from the buildings, or else from the offset across the heading."""
        if buildings := self.recording.buildings:
            return ~buildings.is_blocked(start, end)
        channel = self.scenario.v2v_channel
        max_offsets_m = {
            "same-street": self.scenario.mobility.street_width_m,
            "offset": channel.los_offset_m,
            "always": jnp.inf,
        }
        return _project_on_heading_m(start, end)[1] <= max_offsets_m[channel.line_of_sight]

    def _interpolate(self, segment: Array, scene: Array, elapsed_s: Array) -> TraceFleet:
        current: Any = jax.tree.map(lambda values: values[..., segment], self.recording.segments)
        offset_ms = (self.recording.scene_ms[scene] - current.start_ms) + 1000 * elapsed_s
        duration_ms = current.end_ms - current.start_ms
        displacement_m = current.velocity_mps * jnp.clip(offset_ms, 0, duration_ms) / 1000
        pose = jnp.concatenate([current.start_m + displacement_m, current.heading])
        speed_mps = jnp.hypot(*current.velocity_mps)
        is_present = (offset_ms > -0.5) & (offset_ms < duration_ms + 0.5)
        return TraceFleet(segment, scene, elapsed_s, pose, speed_mps, is_present)


def _project_on_heading_m(start: Positions, end: Positions) -> tuple[Array, Array]:
    """Return the offsets along and across the heading that is better aligned with the path."""
    dx_m, dy_m = start[0] - end[0], start[1] - end[1]
    # The heading of a vehicle that never moves is the zero vector.
    along_m = jnp.maximum(*(jnp.abs(dx_m * pose[2] + dy_m * pose[3]) for pose in (start, end)))
    return along_m, jnp.sqrt(jnp.maximum(dx_m**2 + dy_m**2 - along_m**2, 0.0))
