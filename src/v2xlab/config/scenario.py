"""The scenario: its sections, the quantities derived from them, and the constraints between them.

The defaults are the preset `urban`. In compiled code, floats are traced and all other values are
static, so only a change to an integer or a name causes recompilation.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from v2xlab.config.links import Links, Power, Spectrum
from v2xlab.config.plugins import Plugins
from v2xlab.config.priority import COMMON, PRIORITY, Feedback, PriorityClass, validate_classes
from v2xlab.config.radios import BaseStation, Fading, V2IChannel, V2VChannel, Vehicle
from v2xlab.config.roads import MAX_VEHICLES, Mobility, TraceSettings
from v2xlab.config.section import Section
from v2xlab.config.sidelink import MAX_BROADCASTERS, Broadcast, Sps
from v2xlab.config.task import Goal, Messages, Reward, Traffic

ViewName = Literal["partial", "local", "full"]
VIEW_NAMES: tuple[ViewName, ...] = get_args(ViewName)

MAX_SLOTS = 10_000


class Scenario(Section):
    """The validated, immutable settings of a simulation. Create one with `load_scenario`."""

    name: str = Field("urban", min_length=1, max_length=200)
    """The name of the scenario in results."""
    description: str = Field("", max_length=2000)
    """A one-line description of the scenario."""
    view: ViewName = "partial"
    """The observation level of learned policies. `partial` has sensed interference and no channel
    state information (CSI), `local` adds each link's own CSI, and `full` has global CSI."""
    mobility: Mobility = Mobility()
    """The road layout and the vehicles."""
    trace: TraceSettings = TraceSettings()
    """The parsing of a mobility trace."""
    links: Links = Links()
    """The V2V links."""
    spectrum: Spectrum = Spectrum()
    """The sub-bands and the carrier."""
    power: Power = Power()
    """The transmit powers."""
    vehicle: Vehicle = Vehicle()
    """The vehicles' radios."""
    base_station: BaseStation = BaseStation()
    """The base station."""
    v2v_channel: V2VChannel = V2VChannel()
    """Path loss and shadowing between vehicles."""
    v2i_channel: V2IChannel = V2IChannel()
    """Path loss and shadowing to the base station."""
    fading: Fading = Fading()
    """Small-scale fading."""
    traffic: Traffic = Traffic()
    """The payload, the latency budget and the slot duration."""
    broadcast: Broadcast = Broadcast()
    """Periodic broadcast traffic."""
    sps: Sps = Sps()
    """Semi-persistent scheduling."""
    reward: Reward = Reward()
    """The reward function."""
    goal: Goal = Goal()
    """The objective of `v2xnet`."""
    messages: Messages = Messages()
    """The control channel between links."""
    feedback: Feedback = Feedback()
    """CSI delay, noise and quantisation."""
    plugins: Plugins = Plugins()
    """The selected plugins."""
    priority: dict[str, PriorityClass] = Field(default_factory=dict)
    """The priority classes, by name."""

    _validate_classes = field_validator("priority")(validate_classes)

    @model_validator(mode="before")
    @classmethod
    def _fill_default_station(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The default position belongs to the urban grid, so on a trace the default is `auto`."""
        if not values.get("mobility", {}).get("trace"):
            return values
        return values | {"base_station": {"position_m": "auto"} | values.get("base_station", {})}

    @property
    def files(self) -> dict[str, Path]:
        """The input files, by the key of the setting that names each."""
        paths = {"mobility.trace": self.mobility.trace, "trace.buildings": self.trace.buildings}
        return {key: Path(path) for key, path in paths.items() if path}

    def strip_directories(self) -> Self:
        """Return a copy with bare file names, so that shared output reveals no local path."""
        mobility = self.mobility.model_copy(update={"trace": Path(self.mobility.trace).name})
        trace = self.trace.model_copy(update={"buildings": Path(self.trace.buildings).name})
        return self.model_copy(update={"mobility": mobility, "trace": trace})

    def with_view_plugin(self, view_plugin: str) -> Self:
        """Return a copy in which `plugins.view` is `view_plugin`."""
        plugins = self.plugins.model_copy(update={"view": view_plugin})
        return self.model_copy(update={"plugins": plugins})

    @property
    def link_groups(self) -> dict[str, tuple[int, ...]]:
        """The link indices of each group that has its own results. It is empty without a class."""
        groups = {name: priority_class.links for name, priority_class in self.priority.items()}
        if classified := {link for links in groups.values() for link in links}:
            groups[PRIORITY] = tuple(sorted(classified))
            groups[COMMON] = tuple(sorted(set(range(self.links.count)) - classified))
        return {name: links for name, links in groups.items() if links}

    @property
    def has_interference_penalty(self) -> bool:
        """Whether the reward penalises interference at a priority link."""
        return any(each.interference_weight > 0 for each in self.priority.values())

    @property
    def has_half_duplex_conflicts(self) -> bool:
        """Whether half duplex can block a receiver, because it transmits on another link."""
        return self.vehicle.duplex == "half" and self.links.pairing == "nearest"

    @property
    def has_delivery_goal(self) -> bool:
        """Whether the objective is the V2I rate subject to a delivery probability."""
        return self.goal.maximise == "v2i-rate" and self.traffic.has_payload

    @property
    def objective_description(self) -> str:
        """A noun phrase that names the kind of objective."""
        if self.has_delivery_goal:
            return "a delivery goal"
        return f"the reward with {'a' if self.traffic.has_payload else 'an unlimited'} payload"

    @property
    def bits_per_se(self) -> float:
        """The bits that one sub-band carries in one slot, per bit/s/Hz of spectral efficiency."""
        return self.spectrum.bandwidth_mhz * self.traffic.slot_ms * 1000

    @property
    def slots(self) -> int:
        """The number of slots in `traffic.deadline_ms`."""
        return round(self.traffic.deadline_ms / self.traffic.slot_ms)

    @property
    def action_count(self) -> int:
        """The number of combinations of sub-band and power level."""
        return self.spectrum.bands * len(self.power.v2v_backoff_db)

    @property
    def vehicle_count(self) -> int:
        """The number of vehicles in a drop. If a trace determines it, this is the minimum."""
        road = self.mobility
        if road.vehicles != "auto":
            return road.vehicles
        if road.trace or not road.has_density_based_count:
            return self._count_required_vehicles(self.links.count)
        width_m, height_m = road.size_m
        grid_m = road.blocks[0] * height_m + road.blocks[1] * width_m
        lane_m = 2 * road.lanes * (width_m if road.has_one_street else grid_m)
        spacing_m = road.headway_s * sum(road.speed_mps) / 2
        return round(lane_m / max(spacing_m, 1e-3))

    @property
    def drop_duration_s(self) -> float:
        """The simulated duration of one drop."""
        periods = self.broadcast.warm_up_periods + self.broadcast.periods
        deadline_count = periods if self.traffic.is_broadcast else self.mobility.episodes_per_drop
        return deadline_count * self.traffic.deadline_ms / 1000

    @property
    def is_every_vehicle_an_agent(self) -> bool:
        """Whether all vehicles in a drop transmit, so that none is selected for a role."""
        return self.traffic.is_broadcast

    def _count_required_vehicles(self, transmitter_count: int) -> int:
        links, bands = self.links, self.spectrum.bands
        if self.traffic.is_broadcast and self.mobility.has_density_based_count:
            return 2
        v2v_count = max(transmitter_count, 2) if links.pairing == "nearest" else 2 * links.count
        return v2v_count + bands if links.uplink_vehicles == "separate" else max(v2v_count, bands)

    @model_validator(mode="after")
    def _validate_constraints(self) -> Self:
        for errors in (self._iter_road_errors, self._iter_task_errors, self._iter_radio_errors):
            if message := next(errors(), None):
                raise ValueError(message)
        return self

    def _iter_road_errors(self) -> Iterator[str]:
        road, sites_m = self.mobility, self.base_station.sites_m
        if road.speed_mps[0] > road.speed_mps[1]:
            yield f"mobility.speed_mps must be [lowest, highest]; got {list(road.speed_mps)}."
        step = "slot" if road.moves == "every-slot" else "deadline"
        stride_m = road.speed_mps[1] * getattr(self.traffic, f"{step}_ms") / 1000
        if not road.trace and stride_m + road.street_width_m >= min(road.block_m):
            yield (
                "mobility.block_m must exceed the street width plus the distance driven in one "
                f"{step}, {stride_m + road.street_width_m:.0f} m; got {list(road.block_m)}."
            )
        if self.vehicle_count > MAX_VEHICLES:
            yield (
                f"mobility.speed_mps and mobility.headway_s give more than {MAX_VEHICLES:,} "
                "vehicles, which is the limit. Set mobility.vehicles to a count."
            )
        if road.drop == "freeway" and not road.wrap_around:
            yield "mobility.drop='freeway' requires mobility.wrap_around=true."
        if not road.trace and len(sites_m) > 1:
            yield f"base_station.position_m with {len(sites_m)} stations requires mobility.trace."
        if not road.trace and (self.trace.buildings or self.trace.stations_deg):
            yield "trace.buildings and trace.stations_deg require mobility.trace."
        if sites_m and self.trace.stations_deg:
            yield "With trace.stations_deg, base_station.position_m must be 'auto'."

    def _iter_task_errors(self) -> Iterator[str]:
        link_count, traffic = self.links.count, self.traffic
        for name, priority_class in self.priority.items():
            if (index := max(priority_class.links)) >= link_count:
                yield (
                    f"priority.{name}.links contains link {index}, which does not exist: "
                    f"links.count={link_count} gives the indices 0 to {link_count - 1}."
                )
        if not math.isclose(self.slots * traffic.slot_ms, traffic.deadline_ms):
            yield (
                f"traffic.deadline_ms={traffic.deadline_ms:g} must be an integer multiple of "
                f"traffic.slot_ms={traffic.slot_ms:g}."
            )
        if self.slots > MAX_SLOTS:
            yield f"traffic.deadline_ms spans {self.slots:,} slots; the limit is {MAX_SLOTS:,}."
        if self.reward.scored and self.plugins.reward:
            yield (
                f"reward.scored=true is incompatible with plugins.reward='{self.plugins.reward}', "
                "because the reference search supports only the built-in rewards."
            )
        # With n vehicles there are n (n - 1) links to neighbours.
        min_count = self._count_required_vehicles(math.ceil(0.5 + math.sqrt(0.25 + link_count)))
        if traffic.is_broadcast:
            yield from self._iter_broadcast_errors()
        elif self.vehicle_count < min_count:
            yield (
                f"links.count={link_count} and spectrum.bands={self.spectrum.bands} need "
                f"{min_count} vehicles; got {self.vehicle_count}. Increase mobility.vehicles."
            )

    def _iter_broadcast_errors(self) -> Iterator[str]:
        road, interval_slots = self.mobility, self.sps.interval_slots
        unicast_settings = {
            "Priority classes": self.priority,
            "reward.scored=true": self.reward.scored,
            f"feedback.delay_slots={self.feedback.delay_slots}": self.feedback.delay_slots,
            f"mobility.episodes_per_drop={road.episodes_per_drop}": road.episodes_per_drop > 1,
            "mobility.moves='every-slot'": road.moves == "every-slot",
            f"sps.interval_slots={interval_slots}": interval_slots not in ("auto", self.slots),
        }
        for setting, is_set in unicast_settings.items():
            if is_set:
                yield f"{setting} cannot be used with traffic.mode='broadcast'."
        if self.vehicle_count > MAX_BROADCASTERS:
            yield (
                f"{self.vehicle_count:,} vehicles would broadcast; the limit is "
                f"{MAX_BROADCASTERS:,}. Set mobility.vehicles to a count."
            )

    def _iter_radio_errors(self) -> Iterator[str]:
        links, height_m = self.links, self.base_station.antenna_height_m
        if links.uplink_vehicles == "shared" and self.vehicle.duplex == "half":
            yield (
                "vehicle.duplex='half' requires links.uplink_vehicles='separate', because a "
                "half-duplex vehicle that transmits an uplink never receives."
            )
        if links.uplink_vehicles == "shared" and links.pairing != "nearest":
            yield f"links.pairing='{links.pairing}' requires links.uplink_vehicles='separate'."
        if height_m < (min_m := self.vehicle.antenna_height_m + 0.5):
            yield f"base_station.antenna_height_m must be at least {min_m:g}; got {height_m:g}."
