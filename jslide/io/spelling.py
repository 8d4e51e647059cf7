"""One spelling for each number, truth value, date and time, whichever program or format it came from."""

from __future__ import annotations

import datetime
import re
from typing import Any

import numpy as np

# Matches all that `canonical` may change or must know for a value. Arrow's regular expressions take it too.
VALUE = (
    r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?|[Tt]rue|TRUE|[Ff]alse|FALSE"
    r"|(?:[0-9]{4}-[0-9]{2}-[0-9]{2}[ T]?)?(?:[0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?(?:Z|[-+][0-9:]{2,5})?)?"
)
_VALUE = re.compile(VALUE)
_LONGEST = 40
_FLOAT64_DIGITS = 15  # any more come from the printing
_WIDENED_DIGITS = 11  # a float32 that was printed as a float64 has at least so many


class Float(str):
    """A float that a format holds as such, as it was written. Its point is surely a decimal one."""


def spelled(item: Any) -> str | None:
    """Any scalar that is not text. None if it is a missing value."""
    if isinstance(item, float | np.floating):
        return Float(_shortest(float(str(item)))) if item == item else None
    text = str(item)
    return None if text in ("None", "<NA>", "NaT") else canonical(text)


def canonical(text: str) -> str:
    """Such as 3 for 3.0, true for TRUE, and 2024-01-05 for its midnight. Other text, like 1.10, stays."""
    if not (0 < len(text) < _LONGEST and _VALUE.fullmatch(text)):
        return text
    if text.isalpha():
        return text.lower()
    if ":" in text:
        return _moment(text)
    if text.count("-") == 2 and text[4:5] == "-" and "e" not in text.lower():
        return text
    is_printed_float = "." in text and (text == repr(float(text)) or _digits(text) > _FLOAT64_DIGITS)
    has_exponent = re.search("[eE][-+]", text)  # without a sign, as in 1E5, it is likelier a code
    if is_printed_float or has_exponent or _as_float32(text):
        return _shortest(float(_as_float32(text) or text))
    return text


def _shortest(number: float) -> str:
    return repr(float(_as_float32(repr(number)) or number) + 0.0).removesuffix(".0")


def _digits(number: str) -> int:
    return len(number.lower().partition("e")[0].lstrip("-0.").replace(".", "").rstrip("0"))


def _as_float32(text: str) -> str | None:
    """250.1 for 250.10000610351562, however many of those digits were printed."""
    count = _digits(text)
    if count < _WIDENED_DIGITS or not abs(number := float(text)) < 1 << 24:
        return None
    narrow = np.float32(number)
    return str(narrow) if float(f"{float(narrow):.{count}g}") == number else None


def _moment(text: str) -> str:
    """A time with a zone is given in UTC."""
    try:
        if text[2] == ":":
            return re.sub(r"\.?0*$", "", datetime.time.fromisoformat(text).strftime("%H:%M:%S.%f"), count=1)
        moment = datetime.datetime.fromisoformat(text)
        moment = moment.astimezone(datetime.UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return text
    return moment.isoformat(" ", "microseconds").rstrip("0").removesuffix(".").removesuffix(" 00:00:00")
