"""An input file as a byte stream, with gzip decompression, size limits and truncation detection."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from v2xlab.core.errors import InputError

MAX_FILE_BYTES = 32_000_000_000
MAX_LINE_CHARACTERS = 3_000_000
"""A row of pNEUMA contains up to half an hour at 25 Hz."""
_MAX_COMPRESSION_RATIO = 200
_BLOCK_CHARACTERS = 2**23


class InputStream(io.RawIOBase):
    """The decompressed bytes of a file. A truncated gzip file sets `is_truncated`."""

    _file: Any = None

    def __init__(self, path: Path) -> None:
        self.path, self.is_truncated, self._byte_count = path, False, 0
        if not path.is_file():
            raise InputError(f"Cannot read {path}: there is no such file.")
        self._check_size(path.stat().st_size)
        self._file = path.open("rb")
        self.is_compressed = self._file.peek(2).startswith(b"\x1f\x8b")
        self._reader = gzip.GzipFile(fileobj=self._file) if self.is_compressed else self._file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            chunk = self._reader.read1(len(buffer))
        except EOFError:
            chunk, self.is_truncated = b"", True
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{self.path} is a corrupt gzip file: {error}.") from None
        buffer[: len(chunk)] = chunk
        self._byte_count += len(chunk)
        self._check_size(self._byte_count)
        if self._byte_count > 50_000_000 + _MAX_COMPRESSION_RATIO * self._file.tell():
            raise InputError(
                f"The compression ratio of {self.path} exceeds the limit of "
                f"{_MAX_COMPRESSION_RATIO}. If it is a trace, decompress it first."
            )
        return len(chunk)

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def iter_blocks(self) -> Iterator[tuple[int, str]]:
        """Yield blocks of whole lines of UTF-8 text, each after the number of its first line."""
        line = 1
        try:
            with io.TextIOWrapper(io.BufferedReader(self), "utf-8-sig") as text:
                while block := text.read(_BLOCK_CHARACTERS):
                    remainder = text.readline(MAX_LINE_CHARACTERS)
                    last_line = line + block.count("\n")
                    if len(remainder) == MAX_LINE_CHARACTERS:
                        raise InputError(
                            f"{self.path}, line {last_line}: the line is longer than the limit of "
                            f"{MAX_LINE_CHARACTERS:,} characters."
                        )
                    yield line, block + remainder
                    line = last_line + remainder.count("\n")
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > MAX_FILE_BYTES:
            raise InputError(f"{self.path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
