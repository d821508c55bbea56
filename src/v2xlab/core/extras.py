"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from v2xlab.core.errors import InputError


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed. The message gives the install command."""


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Enclose imports from the extra `name`, and raise `MissingExtraError` if one fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        hint = f"In the v2xlab source directory, run: pip install '.[{name}]'"
        raise MissingExtraError(f"The module {error.name} is not installed. {hint}") from None
