"""Parts of messages."""

from __future__ import annotations


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 row" and "1,024 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
