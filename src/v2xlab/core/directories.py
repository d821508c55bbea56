"""Lock an output directory, so that no file in it is overwritten by accident."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from v2xlab.core.errors import InputError
from v2xlab.core.files import PARTIAL_SUFFIX

_LOCK_NAME = ".lock"


@contextmanager
def lock_directory(directory: Path, marker: str, *, resume: bool) -> Iterator[None]:
    """Create `directory` if necessary, and hold an exclusive lock on it.

    Args:
        directory: A new or empty directory or, with `resume`, the output of an earlier call.
        marker: The name of the file that identifies such output.
        resume: Whether earlier output is accepted.

    Raises:
        InputError: The directory has other contents, or another process holds its lock.
    """

    def validate_contents() -> None:
        if {path.name for path in directory.iterdir()} <= {_LOCK_NAME, marker + PARTIAL_SUFFIX}:
            return
        if not (directory / marker).exists():
            raise InputError(f"{directory} is not empty and has no {marker}. Change --out.")
        if not resume:
            raise InputError(f"{directory} already holds a run. Add --resume, or change --out.")

    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {directory} as a directory: {error.strerror}.") from None
    validate_contents()  # Before locking, so that a rejected directory gets no lock file.
    lock = FileLock(directory / _LOCK_NAME, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {directory}.") from None
    try:
        validate_contents()
        yield
    finally:
        lock.release()
