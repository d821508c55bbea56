"""`sps` against random selection on broadcast traffic, at the standards' speeds and densities."""

from timing import print_header, print_row

import v2xlab
from v2xlab.reporting.formats import format_estimate

POLICIES = ("random", "sps-lte", "sps-nr")
RATIO, GAP = "packet_reception_ratio", "inter_reception_time_ms"
# Preset and km/h. At 15 km/h the urban grid holds more vehicles than can broadcast.
CASES = [("urban", 60), ("freeway", 70), ("freeway", 140), ("urban-nr", 60), ("highway-nr", 140)]


def main() -> None:
    gains = (f"`{name}` minus `random`" for name in POLICIES[1:])
    titles = (*(f"`{name}`" for name in POLICIES), *gains, "Inter-reception times (ms)")
    print_header("Preset", "km/h", "Vehicles", *titles)
    for preset, speed_kmph in CASES:
        changes = {"traffic.mode": "broadcast", "mobility.speed_mps": [speed_kmph / 3.6] * 2}
        result = v2xlab.evaluate(POLICIES, preset, overrides=changes, progress=False)
        print_row(
            f"`{preset}`",
            speed_kmph,
            result.scenario.vehicle_count,
            *(f"{result[name][RATIO].mean:.3f}" for name in POLICIES),
            *(format_estimate(result.difference(x)[RATIO], 3, sign="+") for x in POLICIES[1:]),
            ", ".join(f"{result[name][GAP].mean:.0f}" for name in POLICIES),
        )


if __name__ == "__main__":
    main()
