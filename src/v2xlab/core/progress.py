"""Progress bars on stderr."""

from rich import progress
from rich.console import Console


def make_progress_bars(is_enabled: bool, *, show_counts: bool = True) -> progress.Progress:
    """Return a progress display. Each task needs a `status` field, which follows its bar.

    Args:
        is_enabled: Whether anything is displayed.
        show_counts: Whether to show completed and total counts instead of a percentage.
    """
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn() if show_counts else progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        disable=not is_enabled,
        redirect_stdout=False,
        speed_estimate_period=30 if show_counts else 3600,
        refresh_per_second=4,
    )
