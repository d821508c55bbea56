"""From a SUMO network to a comparison: simulate traffic on it, fine-tune v2xnet, and report.

    pip install eclipse-sumo
    python examples/sumo_to_comparison.py runs/berlin
    python examples/sumo_to_comparison.py runs/mine --net my.net.xml --buildings my.poly.xml

The default network comes with SUMO. It is Berlin-Adlershof, (c) OpenStreetMap contributors, ODbL.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import sumo

import v2xlab

SUMO_HOME = Path(sumo.SUMO_HOME)
BERLIN = SUMO_HOME / "tools/game/DRT/osm.net.xml"
WARM_UP_S, END_S = 300, 1500


def record_traffic(net: Path, directory: Path, trips_per_s: float) -> Path:
    """Simulate random trips, and return the trace that starts after the warm-up."""
    trips, trace = directory / "trips.xml", directory / "traffic.fcd.xml.gz"
    common = [f"--net-file={net}", "--seed=1", f"--end={END_S}"]
    plan = [f"--period={1 / trips_per_s}", "--fringe-factor=5", "--min-distance=500", "--validate"]
    files = [f"--output-trip-file={trips}", f"--route-file={directory / 'routes.xml'}"]
    subprocess.run(
        [sys.executable, SUMO_HOME / "tools/randomTrips.py", *common, *plan, *files], check=True
    )
    drive = [f"--route-files={trips}", f"--fcd-output={trace}", f"--device.fcd.begin={WARM_UP_S}"]
    subprocess.run(
        [SUMO_HOME / "bin/sumo", *common, *drive, "--no-step-log", "--no-warnings"], check=True
    )
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("--net", type=Path, default=BERLIN)
    parser.add_argument("--buildings", default="", help="a polygon file, from polyconvert")
    parser.add_argument("--trips-per-s", type=float, default=1.0)
    parser.add_argument("--scenario", default="urban", help="the radios, links and traffic")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists already")
    arguments.out.mkdir(parents=True)

    trace = record_traffic(arguments.net, arguments.out, arguments.trips_per_s)
    road = {"mobility.trace": trace, "trace.buildings": arguments.buildings}
    summary = v2xlab.trace(
        trace, arguments.scenario, overrides=road, out=arguments.out / "trace.png"
    )
    print(f"{summary.vehicles} vehicles, at most {summary.most_at_once} at once")

    # The pretrained weights join the comparison as v2xnet-shipped.
    comparison = v2xlab.compare(
        arguments.scenario,
        out=arguments.out / "comparison",
        algorithms=["v2xnet"],
        overrides=road | {"train.start_from": "shipped"},
    )
    means = comparison.tables["results"].pivot(index="policy", columns="metric", values="mean")
    print(means.filter(["v2i_sum_rate_mbps", "delivery_probability"]).round(3))
    print(f"Report: {comparison.report}")


if __name__ == "__main__":
    main()
