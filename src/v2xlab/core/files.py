"""Read input files with clear errors, and write output files atomically."""

import functools
import hashlib
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from v2xlab.core.errors import InputError

PARTIAL_SUFFIX = ".partial"


def read_text(path: Path, max_bytes: int) -> str:
    """Return the UTF-8 text of a file of at most `max_bytes`, or raise `InputError`."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def get_file_stamp(path: Path) -> tuple[int, ...]:
    """Return a value that changes with the file, even if a copy preserves its size and mtime."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_size


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file. It is cached until the file changes."""
    return _compute_digest(path, get_file_stamp(path))


@functools.cache
def _compute_digest(path: Path, _stamp: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> Any:
    """Parse a JSON file that v2xlab wrote and can regenerate."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged. Delete it to have it regenerated.") from None


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    """Parse `text`. On a syntax error, raise an `InputError` that names `origin`."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid TOML: {error}.") from None


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path`, so that a crash leaves either the old or the new content."""
    write_files_atomically({path: content})


def write_files_atomically(files: Mapping[Path, bytes]) -> None:
    """Replace several files, but none until all are on disk, so a full disk keeps the old set.

    The last file is the commit marker: it is absent while the others are a mix of old and new.
    """
    partials = {path: path.with_name(path.name + PARTIAL_SUFFIX) for path in files}
    try:
        for path, partial in partials.items():
            partial.unlink(missing_ok=True)  # In an untrusted directory it may be a symlink.
            write_durably(partial, "xb", files[path])
        *others, last = files
        if others:
            last.unlink(missing_ok=True)
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def write_durably(path: Path, mode: str, content: bytes) -> None:
    """Open `path` in the binary `mode`, write `content`, and sync it to disk."""
    try:
        with path.open(mode) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # The error of a failed write has no file name.
        raise OSError(error.errno, error.strerror, str(path)) from None
