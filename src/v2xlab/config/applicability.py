"""Detect settings that cannot affect a scenario, and name the setting that applies instead."""

from collections.abc import Iterable, Iterator

from v2xlab.config.scenario import Scenario
from v2xlab.config.section import flatten_table
from v2xlab.core.errors import InputError

_Rules = Iterator[tuple[str, str]]
"""Unused keys, separated by spaces, and the reason. A key that ends in `.` or `_` is a prefix."""

_UNICAST_KEYS = (
    "power.v2i_ v2i_channel. plugins.v2i_loss fading.on_uplink_signal base_station.antenna_ "
    "base_station.noise_figure_db reward. goal. messages. traffic.outage_target "
    "traffic.required_se sps.first_uses feedback.noise_db feedback.bits vehicle.sensing"
)
_GENERATED_ROAD_KEYS = (
    "mobility.blocks mobility.block_m mobility.wrap_around mobility.cluster_ "
    "mobility.headway_s mobility.speed_mps mobility.straight_probability"
)


def find_unused_settings(scenario: Scenario) -> dict[str, str]:
    """Return a message for each key whose value cannot affect a result of `scenario`."""
    keys, messages = flatten_table(scenario.model_dump()), dict[str, str]()
    for iter_rules in (_iter_mode_rules, _iter_link_rules, _iter_road_rules, _iter_channel_rules):
        for patterns, reason in iter_rules(scenario):
            for pattern in patterns.split():
                is_prefix = pattern.endswith((".", "_"))
                for key in [x for x in keys if x.startswith(pattern)] if is_prefix else [pattern]:
                    messages.setdefault(key, f"{key} has no effect {reason}")
    return messages


def require_used_settings(scenario: Scenario, changed_keys: Iterable[str]) -> None:
    """Raise `InputError` if one of `changed_keys` cannot affect a result of `scenario`."""
    messages = find_unused_settings(scenario)
    for key in changed_keys:
        if key in messages:
            raise InputError(messages[key])


def _iter_mode_rules(scenario: Scenario) -> _Rules:
    if not scenario.traffic.is_broadcast:
        reason = "unless traffic.mode='broadcast'."
        yield "broadcast.packet_bytes", f"{reason} traffic.payload_bytes sets the unicast payload."
        yield "broadcast.", reason
        return
    road, reason = scenario.mobility, "with traffic.mode='broadcast'."
    yield "traffic.payload_bytes", f"{reason} broadcast.packet_bytes sets the packet sizes."
    # With `auto` and no density, the links set the vehicle count.
    if road.has_density_based_count or road.vehicles != "auto":
        yield "links.count links.pairing", f"{reason} mobility.vehicles counts the transmitters."
    yield "links.length_m", f"{reason} broadcast.range_m sets the range."
    # On a trace, these select the cell whose vehicles are simulated.
    cell_keys = "" if road.trace else "base_station.position_m links.cell_radius_m"
    yield f"{_UNICAST_KEYS} {cell_keys}", f"{reason} It applies with traffic.mode='unicast'."


def _iter_link_rules(scenario: Scenario) -> _Rules:
    if scenario.traffic.has_payload:
        yield "traffic.required_se", "unless traffic.payload_bytes='unlimited'."
    else:
        yield "goal. reward.done_se", "with traffic.payload_bytes='unlimited'."
    if not scenario.has_delivery_goal:
        yield "goal.delivery", "unless goal.maximise='v2i-rate'."
    if (pairing := scenario.links.pairing) != "by-length":
        keys = "links.length_m" + ("" if scenario.mobility.trace else " links.cell_radius_m")
        yield keys, f"with links.pairing='{pairing}'. Set links.pairing='by-length'."
    if scenario.power.v2i_control != "open-loop":
        reason = "unless power.v2i_control='open-loop'. power.v2i_dbm sets the fixed power."
        yield "power.v2i_target_dbm power.v2i_compensation", reason
    if scenario.vehicle.duplex != "self-coupling":
        yield "vehicle.self_coupling_db", "unless vehicle.duplex='self-coupling'."
    if scenario.feedback.input_noise_db == "off":
        yield "feedback.input_noise_on", "unless feedback.input_noise_db is a number."


def _iter_road_rules(scenario: Scenario) -> _Rules:
    road = scenario.mobility
    if road.trace:
        reason = "with mobility.trace, which gives the roads, density and speeds."
        yield _GENERATED_ROAD_KEYS, reason
    else:
        yield "trace.", "unless mobility.trace names a file."
    if not scenario.trace.buildings:
        yield "trace.building_types", "unless trace.buildings names a file."
    if road.drop != "cluster":
        yield "mobility.cluster_", "unless mobility.drop='cluster'."
    if not road.has_density_based_count:
        reason = "unless mobility.vehicles='auto' and mobility.drop is 'poisson' or 'freeway'."
        yield "mobility.headway_s", f"{reason} mobility.vehicles sets the number of vehicles."
    if road.drop == "freeway":
        yield "mobility.straight_probability", "with mobility.drop='freeway'."


def _iter_channel_rules(scenario: Scenario) -> _Rules:
    channel = scenario.v2v_channel
    if scenario.fading.model == "none":
        yield "fading.on_uplink_signal", "with fading.model='none'."
    if scenario.trace.buildings:
        keys = "v2v_channel.line_of_sight v2v_channel.los_offset_m"
        yield keys, "with trace.buildings, whose polygons determine LOS."
    elif channel.line_of_sight == "always":
        reason = "with v2v_channel.line_of_sight='always'."
        yield "v2v_channel.shadowing_nlos_db", f"{reason} v2v_channel.shadowing_los_db applies."
        yield "v2v_channel.los_offset_m", reason
    elif scenario.mobility.trace and channel.line_of_sight != "offset":
        yield "v2v_channel.los_offset_m", "unless v2v_channel.line_of_sight='offset'."
    if channel.has_vehicle_blockage:
        keys = "v2v_channel.far_height_offset_m v2v_channel.breakpoint_height_offset_m"
        yield keys, "unless v2v_channel.model is 'winner-plus-b1' or 'winner-ii-b1'."
    else:
        yield "v2v_channel.truck_share", "unless v2v_channel.model is 'nr-urban' or 'nr-highway'."
