"""A streaming XML parser that reports start tags. It never expands or fetches an entity."""

from collections.abc import Callable, Iterator
from typing import Any
from xml.parsers import expat

from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.input_stream import InputStream

_BLOCK_BYTES = 2**20
_MAX_TAG_BYTES = 10_000_000
_MAX_UNCLOSED_TAGS = 100_000


class XmlStream:
    """An Expat parser over `stream`. After parsing, `is_truncated` tells if the XML ended early."""

    def __init__(self, stream: InputStream) -> None:
        self._stream, self.parser, self.is_truncated = stream, expat.ParserCreate(), False

    def make_error(self, message: str) -> InputError:
        """Return an error that names the file and the current line."""
        return InputError(f"{self._stream.path}, line {self.parser.CurrentLineNumber}: {message}")

    def parse_blocks(self, on_start: Callable[[str, dict[str, str]], None]) -> Iterator[list[str]]:
        """Parse the file, and yield after each block the names of the elements that it closed.

        Args:
            on_start: Called with the name and the attributes of each element. A `KeyError` that it
                raises is reported as a missing attribute.
        """
        parser, byte_count, unclosed_count = self.parser, 0, 0
        closed_names: list[str] = []
        parser.StartElementHandler, parser.EndElementHandler = on_start, closed_names.append
        parser.StartDoctypeDeclHandler = self._reject_doctype
        try:
            while block := self._stream.read(_BLOCK_BYTES):
                parser.Parse(block, False)
                byte_count += len(block)
                if byte_count - parser.CurrentByteIndex > _MAX_TAG_BYTES:
                    raise self.make_error(f"a tag exceeds the limit of {_MAX_TAG_BYTES:,} bytes.")
                unclosed_count = 0 if closed_names else unclosed_count + block.count(b">")
                if unclosed_count > _MAX_UNCLOSED_TAGS:
                    raise self.make_error(f"over {_MAX_UNCLOSED_TAGS:,} elements are not closed.")
                yield closed_names
                closed_names.clear()
        except expat.ExpatError as error:
            raise self.make_error(f"invalid XML: {expat.ErrorString(error.code)}.") from None
        except KeyError as error:
            raise self.make_error(f"the attribute {error} is missing.") from None
        except (LookupError, UnicodeError):
            raise self.make_error("the encoding is unknown. Save the file as UTF-8.") from None
        try:
            parser.Parse(b"", True)
        except expat.ExpatError:
            self.is_truncated = True
        yield closed_names

    def _reject_doctype(self, *_: Any) -> None:
        raise self.make_error("a DOCTYPE is not supported, because entities are never expanded.")
