"""Every timing of docs/performance.md: python benchmarks/performance.py [PART...]

Run it on an idle machine. It imports nothing heavy, which would count in its children's memory.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import Timing, print_header, print_row, time_command

BENCHMARK_DIRECTORY = Path(__file__).parent
SLOTS = 100
COLUMNS = ("Wall (s)", "Cores busy", "Compiling (s)", "Peak (MB)")
_DIRECTORY_INDICES = itertools.count()


def format_timing(timing: Timing) -> tuple[str, ...]:
    busy = timing.cpu_s / timing.wall_s
    return f"{timing.wall_s:.1f}", f"{busy:.1f}", f"{timing.compile_s:.1f}", f"{timing.peak_mb:.0f}"


def format_options(scenario: str, links: int, bands: int, *changes: str) -> str:
    settings = (f"links.count={links}", f"spectrum.bands={bands}", *changes)
    return f"--scenario {scenario} --quiet " + " ".join(f"--set {x}" for x in settings)


def time_line(line: str, scratch_directory: Path, cache: Path | None = None) -> Timing:
    """In `line`, NEW stands for a new directory and DIR for `scratch_directory`."""
    line = line.replace("NEW", f"DIR/{next(_DIRECTORY_INDICES)}").replace(
        "DIR", str(scratch_directory)
    )
    return time_command(*line.split(), cache=cache)


def time_cold_and_warm(line: str, scratch_directory: Path) -> tuple[Timing, Timing]:
    cache = scratch_directory / f"cache-{next(_DIRECTORY_INDICES)}"
    return time_line(line, scratch_directory, cache), time_line(line, scratch_directory, cache)


def write_traces(scratch_directory: Path, steps: int) -> str:
    if not (directory := scratch_directory / f"steps-{steps}").exists():
        directory.mkdir()
        subprocess.run(
            [sys.executable, BENCHMARK_DIRECTORY / "inputs.py", directory, str(steps)], check=True
        )
    return f"DIR/{directory.name}"


def time_commands(scratch_directory: Path) -> None:
    """Time each command with a cold and then a warm compilation cache."""
    for links in (3, 300):
        rng = random.Random(0)
        slot = {"link_tx": [*range(links)], "link_rx": [*range(links, 2 * links)]}
        slot |= {"band": [x % 3 for x in range(links)], "power_dbm": [20] * links, "n_bands": 3}
        slot["positions_m"] = [[rng.uniform(0, 700), 0] for _ in range(2 * links)]
        (scratch_directory / f"slot-{links}.json").write_text(json.dumps(slot))
    for values in (3, 30):
        axis = f"axes.power.v2v_max_dbm = {[x + 0.5 for x in range(values)]}"
        study = f'scenario = "paper-liang"\nschemes = ["random", "best-sinr", "sps"]\n{axis}'
        (scratch_directory / f"study-{values}.toml").write_text(study)
    compare_options = format_options("paper-amarl", 5, 3) + " --episodes 50 --drops 130 --out NEW"
    lines = {
        "`--help`": "--help",
        "`scenarios`": "scenarios",
        "`evaluate` two rules, 130 drops": "evaluate random least-interference --drops 130",
        "`evaluate v2xnet`, 130 drops": "evaluate v2xnet --drops 130",
        "`evaluate v2xnet`, to a goal": "evaluate v2xnet --drops 130 --set goal.delivery=0.95",
        "`budget`, 3 links": "budget DIR/slot-3.json",
        "`budget`, 300 links": "budget DIR/slot-300.json --json",
        "`export v2xnet`, 5 x 3": "export v2xnet --out NEW.onnx --set links.count=5 "
        "--set spectrum.bands=3",
        "`export v2xnet`, 37 x 11": "export v2xnet --out NEW.onnx --set links.count=37 "
        "--set spectrum.bands=11",
        "`sweep`, 9 cells": "sweep DIR/study-3.toml --out NEW",
        "`sweep`, 90 cells": "sweep DIR/study-30.toml --out NEW",
        "`compare`, 5 x 3, 50 episodes": f"compare {compare_options}",
    }
    print_header("Command", *COLUMNS, "Again (s)")
    for name, line in lines.items():
        cold, warm = time_cold_and_warm(line, scratch_directory)
        print_row(name, *format_timing(cold), f"{warm.wall_s:.1f}")


def time_long_commands(scratch_directory: Path) -> None:
    print_header("Command", *COLUMNS)
    for line in ("compare", "reproduce amarl --budget quick", "reproduce priority --budget quick"):
        print_row(
            f"`{line}`", *format_timing(time_line(f"{line} --out NEW --quiet", scratch_directory))
        )


def time_simulator(scratch_directory: Path) -> None:
    cases = [
        ("least-interference", "paper-amarl", 4, 4, 2_000_000),
        ("least-interference", "paper-amarl", 20, 20, 100_000),
        ("least-interference", "paper-amarl", 100, 100, 2000),
        ("all_fades:AllFades", "paper-amarl", 4, 4, 600_000),
        ("../examples/rule.py:Steady", "paper-amarl", 4, 4, 100_000),
        ("least-interference", "urban", 8, 4, 50_000),
    ]
    print_header("Policy", "Scenario", "Links x bands", "Drops", *COLUMNS, "Slots per CPU second")
    for policy, scenario, links, bands, drops in cases:
        timing = time_line(
            f"evaluate {policy} {format_options(scenario, links, bands)} --drops {drops}",
            scratch_directory,
        )
        case = f"`{policy.split(':')[-1]}`", f"`{scenario}`", f"{links} x {bands}", f"{drops:,}"
        print_row(*case, *format_timing(timing), f"{round(drops * SLOTS / timing.cpu_s, -1):,.0f}")


def time_large_roads(scratch_directory: Path) -> None:
    drops, trace = 400, f"mobility.trace={write_traces(scratch_directory, 400)}/table.csv"
    cases = [
        ("least-interference", "urban", "mobility.vehicles=1000"),
        ("least-interference", "urban", "mobility.vehicles=10000"),
        ("least-interference", "urban-nr", "mobility.vehicles=1000"),
        ("least-interference", "urban", trace),
        ("sps", "urban", "mobility.vehicles=1000"),
        ("v2xnet", "urban", "mobility.vehicles=1000"),
    ]
    print_header("Policy", "Scenario", "Vehicles", *COLUMNS, "Slots per second")
    for policy, scenario, settings in cases:
        timing = time_line(
            f"evaluate {policy} {format_options(scenario, 200, 20, settings)} --drops {drops}",
            scratch_directory,
        )
        vehicles = "500, from a trace" if settings == trace else f"{int(settings.split('=')[1]):,}"
        rate = f"{round(drops * SLOTS / timing.wall_s, -1):,.0f}"
        print_row(f"`{policy}`", f"`{scenario}`", vehicles, *format_timing(timing), rate)


def time_policies(scratch_directory: Path) -> None:
    names = "silent random least-interference best-sinr sps-lte sps-nr v2xnet v2xnet-bs"
    names += " best-response greedy wmmse solen solen-original brute-force optimum"
    print_header("Policy", "Small (s)", "Again (s)", "Large: links x bands", *COLUMNS)
    for name in names.split():
        settings = (
            ("paper-priority", "traffic.deadline_ms=1000") if "-bs" in name else ("paper-liang",)
        )
        links, bands = (6, 5) if name in ("brute-force", "optimum") else (23, 7)
        fixed = 4 * ("-bs" in name)  # Its weights fit four bands.
        small, bands = format_options(settings[0], 3, fixed or 3, *settings[1:]), fixed or bands
        cold, warm = time_cold_and_warm(f"evaluate {name} {small} --drops 130", scratch_directory)
        large = format_options(settings[0], links, bands, *settings[1:])
        timing = time_line(f"evaluate {name} {large} --drops 700", scratch_directory)
        times = f"{cold.wall_s:.1f}", f"{warm.wall_s:.1f}"
        print_row(f"`{name}`", *times, f"{links} x {bands}", *format_timing(timing))


def time_learners(scratch_directory: Path) -> None:
    names = "amarl amarl-no-attention fingerprint-marl single-agent meta-rl ippo mappo vdn qmix"
    names += " v2xnet v2xnet-bs priority-dqn c-decision gnn-rl"
    print_header("Learner", "Small (s)", "Large: links x bands", *COLUMNS)
    for name in names.split():
        is_centralised = name in ("v2xnet-bs", "priority-dqn", "c-decision", "gnn-rl")
        scenario = "paper-priority" if is_centralised else "paper-liang"
        links, bands = (5, 3) if name in ("priority-dqn", "c-decision") else (9, 5)
        small, large = (
            time_line(
                f"train {name} {format_options(scenario, *size)} --episodes {episodes} --out NEW",
                scratch_directory,
            )
            for size, episodes in (((3, 2), 10), ((links, bands), 100))
        )
        print_row(f"`{name}`", f"{small.wall_s:.1f}", f"{links} x {bands}", *format_timing(large))


def time_readers(scratch_directory: Path) -> None:
    small, large = write_traces(scratch_directory, 40), write_traces(scratch_directory, 4000)
    names = "fcd.xml fcd.xml.gz table.csv commas.csv spaces.txt degrees.csv table.parquet ns2.tcl"
    lines = {name: f"trace TRACES/{name} --json" for name in names.split()}
    lines["buildings.xml"] = (
        "trace TRACES/table.parquet --set trace.buildings=TRACES/buildings.xml --out NEW.png"
    )
    print_header("File", "Small (s)", "Large: size (MB)", "Wall (s)", "Peak (MB)")
    for name, line in lines.items():
        cold, timing = (
            time_line(line.replace("TRACES", x), scratch_directory) for x in (small, large)
        )
        size_mb = (scratch_directory / large.removeprefix("DIR/") / name).stat().st_size / 1e6
        times = f"{cold.wall_s:.1f}", f"{size_mb:.1f}", f"{timing.wall_s:.1f}"
        print_row(f"`{name}`", *times, f"{timing.peak_mb:.0f}")


def time_growth(scratch_directory: Path) -> None:
    """Time each job at two sizes with a warm cache, minus the time of its smallest size."""
    evaluate_command = "evaluate least-interference --scenario paper-amarl"
    traces = {x: write_traces(scratch_directory, x) for x in (40, 400, 4000)}
    jobs = {
        "Drops": (f"{evaluate_command} --drops {{}}".format, 1000, 100_000),
        "Links": (f"{evaluate_command} --drops 20000 --set links.count={{}}".format, 1, 5),
        "Episodes": ("train amarl --scenario paper-amarl --out NEW --episodes {}".format, 2, 150),
        "Steps of a trace": (lambda x: f"trace {traces[x]}/fcd.xml --json", 40, 400),
    }
    print_header("Of", "Size", "Seconds", "At ten times", "Ratio", "Peak (MB)", "At ten times")
    for name, (line, min_size, size) in jobs.items():
        baseline, one, ten = (
            time_cold_and_warm(line(x), scratch_directory)[1] for x in (min_size, size, 10 * size)
        )
        one_s, ten_s = one.wall_s - baseline.wall_s, ten.wall_s - baseline.wall_s
        times = f"{one_s:.1f}", f"{ten_s:.1f}", f"{ten_s / one_s:.0f}"
        print_row(name, f"{size:,}", *times, f"{one.peak_mb:.0f}", f"{ten.peak_mb:.0f}")


def time_functions(_: Path) -> None:
    subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "functions.py"], check=True)


def time_environments(_: Path) -> None:
    subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "environments.py"], check=True)


PARTS = (
    time_commands,
    time_long_commands,
    time_functions,
    time_simulator,
    time_large_roads,
    time_environments,
)
PARTS += (time_policies, time_learners, time_readers, time_growth)

if __name__ == "__main__":
    by_name = {part.__name__.removeprefix("time_"): part for part in PARTS}
    with tempfile.TemporaryDirectory() as directory:
        for requested in sys.argv[1:] or by_name:
            print(f"\n{requested}\n", flush=True)
            by_name[requested](Path(directory))
