"""The column names, units and agent types of the known table layouts.

Column names are written as `normalize_name` returns them: lower case, letters and digits only.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

LONGITUDE_NAMES, LATITUDE_NAMES = "longitude lon lng long", "latitude lat"
FRAME_NAMES = "frame frameid framenumber framenum frameno frameindex frameidx tick"
STEP_NAMES = "timestep step"
"""These columns contain seconds in some files and a counter in others."""

# By role, in order of preference. SUMO names its columns after the first agent, vehicle or person.
COLUMN_NAMES = {
    "time": "timesteptime time globaltime timestamp t datetime simtime datatimestep "
    f"{STEP_NAMES} {FRAME_NAMES}",
    "id": "vehicleid vehid trackid carid nodeid id vehicle node personid "
    "trajectoryid taxiid agentid objectid actorid",
    "x": f"vehiclex x localx globalx posx xpos positionx {LONGITUDE_NAMES} personx xcenter",
    "y": f"vehicley y localy globaly posy ypos positiony {LATITUDE_NAMES} persony ycenter",
    "lane": "vehiclelane lane personlane",
    "edge": "vehicleedge edge personedge",
    "person": "personid",
    "type": "vehicletype type agenttype persontype objecttype actortype typeid "
    "class objectclass agentclass vehicleclass vclass category label",
    "speed": "vehiclespeed speed velocity vvel personspeed",
    "velocity_x": "xvelocity velocityx vx velx",
    "velocity_y": "yvelocity velocityy vy vely",
}

# Regular expressions that are searched for in the lower-case type.
_PERSON_TYPES = r"(?<![a-z])(ped|pedtype|pedestrians?|walker)(?![a-z])|^(person|human)$"
_NON_VEHICLE_TYPES = rf"{_PERSON_TYPES}|^(static|spectator)$|^(static|traffic|sensor|controller)\."
_NON_MOTOR_TYPES = rf"{_NON_VEHICLE_TYPES}|bicycle|^cyclist$"
_ARGOVERSE_TYPES = rf"{_NON_MOTOR_TYPES}|^(background|construction)$"


@dataclass(frozen=True)
class Layout:
    """The conventions of one data set or exporter."""

    name: str = ""
    """The name in notes."""
    signatures: tuple[str, ...] = ()
    """A header has this layout if it contains all the names of any one signature."""
    units: Mapping[str, str] = field(default_factory=dict)
    """The unit of each column, by name."""
    frame_s: float | None = None
    """The unit of a time column that counts frames or steps."""
    has_fixed_units: bool = False
    """Whether the format guarantees seconds, metres or degrees, and metres per second."""
    excluded_types: str = _NON_VEHICLE_TYPES
    """The regular expression that matches the types of non-vehicles."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Column names by role, for the roles that only some layouts have.

    `id_suffix` distinguishes vehicles that share an id. `recording` must be constant, because
    each recording has its own clock or map. `length` is 0 for agents that are not vehicles.
    """
    repeated_from: str = ""
    """The first column of the repeating group, if a row contains a whole trajectory."""
    caveat: str = ""
    """A sentence for the note on this layout."""


GENERIC = Layout()
SIMULATOR = Layout(
    signatures=("timesteptime", "datatimestep"),
    has_fixed_units=True,
    excluded_types=_PERSON_TYPES,
)
"""The outputs of SUMO, and ns-2 mobility."""

_LAYOUTS = (
    SIMULATOR,
    Layout(
        "NGSIM",
        signatures=(
            "globaltime localx",
            "vehicleid globaltime globalx",
            "vehicleid frameid localx",
            "vehicleid frameid globalx",
            "vvel localx",
            "vvel globalx",
        ),
        units=dict.fromkeys(("localx", "localy", "globalx", "globaly"), "ft")
        | {"globaltime": "ms", "vvel": "ft/s"},
        frame_s=0.1,
        columns={"id_suffix": "totalframes", "recording": "location"},
    ),
    # Data sets at other frame rates share highD's leading columns, so they are not a signature.
    Layout(
        "highD",
        signatures=("frame xvelocity frontsightdistance precedingxvelocity",),
        units={"x": "m", "y": "m", "xvelocity": "m/s"},
        frame_s=0.04,
    ),
    Layout(
        "inD, rounD, exiD or uniD",
        signatures=("trackid xcenter tracklifetime", "trackid xcenter recordingid"),
        units={"xcenter": "m", "ycenter": "m", "xvelocity": "m/s"},
        frame_s=0.04,
        excluded_types=_NON_MOTOR_TYPES,
        columns={"length": "length", "recording": "recordingid"},
    ),
    Layout(
        "INTERACTION",
        signatures=("trackid frameid timestampms agenttype",),
        units={"x": "m", "y": "m", "vx": "m/s"},
        frame_s=0.1,
        excluded_types=_NON_MOTOR_TYPES,
        columns={"recording": "caseid"},
    ),
    Layout(
        "Argoverse 1",
        signatures=("timestamp trackid objecttype cityname",),
        units={"x": "m", "y": "m", "timestamp": "s"},
        columns={"recording": "cityname"},
        caveat="Its type OTHERS includes persons, who cannot be told apart from vehicles.",
    ),
    Layout(
        "Argoverse 2",
        signatures=("trackid timestep objecttype positionx",),
        units={"positionx": "m", "positiony": "m", "velocityx": "m/s"},
        frame_s=0.1,
        excluded_types=rf"{_ARGOVERSE_TYPES}|^unknown$",
        columns={"recording": "scenarioid"},
    ),
    Layout(
        "pNEUMA",
        signatures=("trackid traveledd avgspeed lat lon",),
        units={"time": "s", "speed": "km/h"},
        excluded_types=_NON_MOTOR_TYPES,
        repeated_from="lat",
    ),
    # Tables derived from Argoverse keep its types, but not always its units.
    Layout(signatures=("trackid objecttype",), excluded_types=_ARGOVERSE_TYPES),
)


def find_layout(names: Collection[str]) -> Layout:
    """Return the first layout that has a signature among the normalized column `names`."""
    for layout in _LAYOUTS:
        if any(set(signature.split()) <= set(names) for signature in layout.signatures):
            return layout
    return GENERIC
