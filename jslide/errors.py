"""Errors that the user can fix. The commands print them as one message and exit with status 2."""

from __future__ import annotations

import numbers
import os


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names the cause and the remedy."""


class DataError(InputError):
    """Data cannot be read or used.

    Args:
        cause: What is wrong, and how to fix it.
        path: The file, if it is one.
        line: From 1; None for the file as a whole.
    """

    def __init__(
        self, cause: str, path: str | os.PathLike[str] | None = None, line: int | None = None
    ) -> None:
        self.cause, self.path, self.line = cause, path, line
        place = [os.fspath(path)] if path is not None else []
        if line is not None:
            place.append(f"line {line}")
        super().__init__(f"{', '.join(place)}: {cause}" if place else cause)

    def __reduce__(self) -> tuple[type[DataError], tuple[object, ...]]:
        return type(self), (self.cause, self.path, self.line)


class ConfigError(InputError):
    """A setting is unknown, out of range, or at odds with the data or the machine."""


class ModelError(InputError):
    """A saved model or checkpoint is missing, damaged or from a newer release."""


class DivergedError(InputError):
    """The loss or the weights stopped being finite."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 row" and "1,024 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ConfigError(f"{name} must be a whole number of at least 1; got {value!r}.")
    return int(value)
