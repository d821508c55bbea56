"""`trace`: a summary of a mobility trace, and of how a scenario would use it."""

from pathlib import Path

from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.core.errors import InputError
from v2xlab.core.files import write_atomically
from v2xlab.mobility.traces.summary import TraceSummary, summarise_trace

_FIGURE_FORMATS = ("png", "svg", "pdf")


def trace(
    file: str | Path,
    scenario: ScenarioSource = DEFAULT_SCENARIO,
    *,
    overrides: Overrides = None,
    out: str | Path | None = None,
) -> TraceSummary:
    """Read and summarise a mobility trace.

    Args:
        file: SUMO floating-car data, an ns-2 movement file, or a table of positions.
        scenario: A preset's name, a TOML file or a `Scenario`. Its `trace.*` settings apply.
        overrides: Settings to change, by dotted key.
        out: A `.png`, `.svg` or `.pdf` file in which to draw the map and the vehicles over time.

    Returns:
        The trace's size, extent, base stations and time splits.
    """
    file_format = Path(out or "").suffix[1:].lower()
    if out is not None and file_format not in _FIGURE_FORMATS:
        raise InputError(f"out='{out}' must end in .png, .svg or .pdf.")
    if not str(file):
        raise InputError("file must be the path of a trace; got ''.")
    resolved = load_scenario(scenario, {**(overrides or {}), "mobility.trace": str(file)})
    summary = summarise_trace(resolved)
    if out is not None:
        from v2xlab.reporting.maps import render_trace_map  # Matplotlib is slow to import.

        content = render_trace_map(summary, resolved, file_format)
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(out), content)
    return summary
