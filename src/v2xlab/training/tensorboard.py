"""Incremental export of a run's two logs in TensorBoard's format."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from v2xlab.core.extras import require_extra
from v2xlab.training.runs import METRICS_LOG, VALIDATION_LOG

_SUBDIRECTORY = "tensorboard"
# Writing a point takes longer than simulating an episode.
_MAX_POINT_COUNT = 500


def require_tensorboard() -> Any:
    """Return TensorBoard's writer class, or raise an error with the install command."""
    with require_extra("tensorboard"):
        from tensorboard.summary import Writer
    return Writer


class TensorBoardLogger:
    """The step is the episode. A point of a training curve is the mean since the previous one."""

    def __init__(self, directory: Path, episodes: int) -> None:
        self._directory, self._episodes = directory, episodes
        self._read_bytes = dict.fromkeys((METRICS_LOG, VALIDATION_LOG), 0)
        self._writer_class = require_tensorboard()
        self._writer: Any = None

    def update(self, *, last: bool) -> None:
        """Write the new rows. The first call replaces earlier events, so none is duplicated."""
        if self._writer is None:
            for path in (self._directory / _SUBDIRECTORY).glob("events.out.tfevents.*"):
                path.unlink()
            self._writer = self._writer_class(str(self._directory / _SUBDIRECTORY))
        for tag, value, episode in self._iter_new_points():
            self._writer.add_scalar(tag, value, episode)
        self._writer.close() if last else self._writer.flush()

    def _iter_new_points(self) -> Iterator[tuple[str, float, int]]:
        names, rows = self._read_new_rows(METRICS_LOG)
        values = np.array(rows, float)
        window = (values[:, 0] - 1) * _MAX_POINT_COUNT // self._episodes
        for part in np.split(values, 1 + np.flatnonzero(np.diff(window))):
            for name, mean in zip(names[1:], part.mean(axis=0)[1:], strict=True):
                yield f"train/{name}", mean, int(part[-1, 0])
        for episode, metric, mean, *_ in self._read_new_rows(VALIDATION_LOG)[1]:
            yield f"validation/{metric}", float(mean), int(episode)

    def _read_new_rows(self, name: str) -> tuple[list[str], list[list[str]]]:
        with (self._directory / name).open("rb") as file:
            header = file.readline()
            file.seek(max(self._read_bytes[name], len(header)))
            names, *rows = csv.reader(io.StringIO((header + file.read()).decode()))
            self._read_bytes[name] = file.tell()
        return names, rows
