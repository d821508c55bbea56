"""Results as terminal tables."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Table

from v2xlab.envs.spectrum_sharing.slot_budget import SlotBudget
from v2xlab.evaluation.jackknife import Estimates
from v2xlab.evaluation.results import Evaluation
from v2xlab.reporting.formats import describe_intervals
from v2xlab.reporting.tables import ReportTable, tabulate_evaluation


def print_evaluation(
    evaluation: Evaluation, over_seeds: Mapping[str, Estimates] | None = None
) -> None:
    """Print the main metrics, the notes and the legend of the intervals. `--json` has the rest."""
    sections = tabulate_evaluation(evaluation, over_seeds or {}, is_compact=True)
    tables = [table for section in sections.values() for table in section]
    for table in tables:
        _print_table(table)
    notes = (f"{result.policy}: {note}" for result in evaluation.results for note in result.notes)
    legend = describe_intervals([x for table in tables for x in table.estimates])
    print(*evaluation.notes, *notes, legend, sep="\n\n", end="\n\n")


def print_tables(tables: Iterable[ReportTable]) -> None:
    """Print each table with the legend of its intervals."""
    for table in tables:
        _print_table(table)
        print(table.legend, end="\n\n")


def print_budget(slot: SlotBudget) -> None:
    """Print the link budget of one slot."""
    links, bands = np.arange(len(slot.band)), np.arange(len(slot.uplink_tx))
    link_columns = {
        "Link": [f"{link}{'*' * bool(slot.deaf[link])}" for link in links],
        "Vehicles": [f"{tx} > {rx}" for tx, rx in zip(slot.link_tx, slot.link_rx, strict=True)],
        "Band": slot.band,
        "Power\ndBm": np.where(slot.active, np.char.mod("%.1f", slot.power_dbm), "off"),
    }
    loss_db = slot.loss_v2v_db[slot.link_tx, slot.link_rx, slot.band]
    levels_dbm = slot.v2v_signal_dbm, slot.sensed_interference_dbm[links, slot.band]
    _print_levels("V2V links", link_columns, loss_db, *levels_dbm, slot.v2v_rate_mbps)
    if slot.deaf.any():
        print("* Half duplex: this receiver transmits (V2V or an uplink), so it cannot receive.\n")
    power = np.char.mod("%.1f", slot.uplink_power_dbm)
    uplink_columns = {"Band": bands, "Vehicle": slot.uplink_tx, "Power\ndBm": power}
    levels = slot.loss_v2i_db[slot.uplink_tx, bands], slot.v2i_signal_dbm, slot.v2i_interference_dbm
    _print_levels("V2I uplinks", uplink_columns, *levels, slot.v2i_rate_mbps)
    print("Signal = power - loss + both antenna gains - the receiver's noise figure.")
    print(f"The noise power is {slot.noise_dbm:.1f} dBm in each band.")


def _print_levels(caption: str, columns: Mapping[str, Any], *levels: NDArray) -> None:
    loss_db, signal_dbm, interference_dbm, rate_mbps = levels
    decibels = np.char.mod(
        "%.1f", [loss_db, signal_dbm, interference_dbm, signal_dbm - interference_dbm]
    )
    cells = np.column_stack([*columns.values(), *decibels, np.char.mod("%.3f", rate_mbps)])
    headers = [*columns, "Loss\ndB", "Signal\ndBm", "I + N\ndBm", "SINR\ndB", "Rate\nMbps"]
    _print_table(ReportTable(caption, headers, cells.tolist()))


def _print_table(table: ReportTable) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, header in enumerate(table.headers):
        is_text = index < table.text_column_count
        grid.add_column(header, justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    # Users' names are text, not markup, and a file or a pipe has no width limit.
    width = None if sys.stdout.isatty() else 10_000
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(table.caption, style="bold")
    console.print(grid)
    console.print()
