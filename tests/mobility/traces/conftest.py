import numpy as np
import pandas as pd
import pytest

from v2xlab import trace


@pytest.fixture
def make_traffic():
    """Vehicles on straight lines, with columns frame, time, id, x, y, vx, vy and speed in SI."""

    def make(step_s=0.1, vehicle_count=6, step_count=30, speed_mps=12.0, size_m=200.0):
        rng = np.random.default_rng(0)
        start_m = rng.uniform(0, size_m, (2, vehicle_count))
        heading = rng.uniform(0, 2 * np.pi, vehicle_count)
        speeds_mps = speed_mps * rng.uniform(0.8, 1.2, vehicle_count)
        vehicle, frame = np.divmod(np.arange(vehicle_count * step_count), step_count)
        vx, vy = (speeds_mps * [np.cos(heading), np.sin(heading)])[:, vehicle]
        time_s = (frame * step_s).round(6)
        x_m, y_m = start_m[:, vehicle] + time_s * [vx, vy]
        columns = {"frame": frame, "time": time_s, "id": vehicle + 1, "x": x_m, "y": y_m}
        return pd.DataFrame(columns | {"vx": vx, "vy": vy, "speed": speeds_mps[vehicle]})

    return make


@pytest.fixture
def load_table(tmp_path):
    """Save text, or columns as CSV, under a new name, and return its summary."""

    def load(content, header=True, **settings):
        if not isinstance(content, str):
            content = pd.DataFrame(content).to_csv(index=False, header=header)
        path = tmp_path / f"table-{len(list(tmp_path.iterdir()))}.csv"
        path.write_text(content)
        return trace(path, overrides={"trace": settings})

    return load


@pytest.fixture
def assert_traffic():
    """Compare a summary's times and positions with a frame from `make_traffic`."""

    def compare(summary, expected):
        actual = summary.table()
        assert summary.vehicles == expected["id"].nunique()
        np.testing.assert_allclose(
            actual["time_s"] - summary.first_time_s, expected["time"], 0, 1e-3
        )
        np.testing.assert_allclose(actual[["x_m", "y_m"]], expected[["x", "y"]], 0, 1e-3)

    return compare
