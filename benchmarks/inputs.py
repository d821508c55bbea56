"""Synthetic traffic in each format that the readers take: python inputs.py DIRECTORY STEPS"""

import gzip
import sys
from pathlib import Path

import numpy as np
import pandas as pd

VEHICLES = 500


def generate_traffic(steps: int) -> pd.DataFrame:
    """Each vehicle drives back and forth on one street of a grid, 1.2 km wide."""
    rng = np.random.default_rng(0)
    street_m, start_m = 200 * rng.integers(7, size=VEHICLES), rng.uniform(0, 2400, VEHICLES)
    time_s, vehicle_index = np.divmod(np.arange(steps * VEHICLES), VEHICLES)
    along_m = abs((start_m[vehicle_index] + time_s * (8 + vehicle_index % 7)) % 2400 - 1200).round(
        2
    )
    x_m, y_m = np.where(
        vehicle_index % 2, [along_m, street_m[vehicle_index]], [street_m[vehicle_index], along_m]
    )
    return pd.DataFrame({"time": time_s, "id": vehicle_index, "x": x_m, "y": y_m})


def write_all(directory: Path, steps: int) -> None:
    rows = generate_traffic(steps)
    rows.to_csv(directory / "table.csv", index=False)
    rows.to_csv(directory / "commas.csv", index=False, sep=";", decimal=",")
    rows.to_csv(directory / "spaces.txt", index=False, sep=" ", header=False)
    rows.to_parquet(directory / "table.parquet")
    degrees = {"x": (13 + rows["x"] / 68e3).round(7), "y": (52 + rows["y"] / 111e3).round(7)}
    rows.assign(**degrees).to_csv(directory / "degrees.csv", index=False)
    with (directory / "fcd.xml").open("w") as fcd, (directory / "ns2.tcl").open("w") as ns2:
        fcd.write("<fcd-export>\n")
        for time_s, step in rows.groupby("time"):
            fcd.write(f'    <timestep time="{time_s}.00">\n')
            for _, name, x_m, y_m in step.itertuples(index=False):
                fcd.write(
                    f'        <vehicle id="{name}" x="{x_m:.2f}" y="{y_m:.2f}" angle="90.00" type='
                    '"DEFAULT_VEHTYPE" speed="9.50" pos="41.20" lane="A1B1_0" slope="0.00"/>\n'
                )
                if not time_s:
                    ns2.write(f"$node_({name}) set X_ {x_m}\n$node_({name}) set Y_ {y_m}\n")
                ns2.write(f'$ns_ at {time_s}.0 "$node_({name}) setdest {x_m} {y_m} 9.50"\n')
            fcd.write("    </timestep>\n")
        fcd.write("</fcd-export>\n")
    (directory / "fcd.xml.gz").write_bytes(gzip.compress((directory / "fcd.xml").read_bytes(), 1))
    corners = np.random.default_rng(0).integers(6, size=(steps, 2)) * 200 + 20
    shapes = (f"{x},{y} {x + 160},{y} {x + 160},{y + 160} {x},{y + 160}" for x, y in corners)
    polygons = "".join(f'<poly type="building" shape="{shape}"/>\n' for shape in shapes)
    (directory / "buildings.xml").write_text(f"<additional>\n{polygons}</additional>\n")


if __name__ == "__main__":
    write_all(Path(sys.argv[1]), int(sys.argv[2]))
