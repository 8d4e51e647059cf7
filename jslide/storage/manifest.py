"""The JSON file that describes a model or a checkpoint, with its format and a checksum."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jslide.errors import ModelError


def write_manifest(path: Path, facts: Mapping[str, Any]) -> None:
    """`facts` has the "format"."""
    facts = json.loads(
        json.dumps(facts, default=lambda x: x.tolist() if hasattr(x, "tolist") else os.fspath(x))
    )
    sealed = {"checksum": _checksum(facts)}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in (facts | sealed).items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")


def read_manifest(path: Path, newest: int) -> dict[str, Any]:
    """Raises `ModelError` for a format past `newest`, and OSError or another ValueError for damage."""
    facts = json.loads(path.read_bytes())
    if not isinstance(facts, dict) or type(facts.get("format")) is not int or facts["format"] < 1:
        raise ValueError(f"{path.name} has no format number")
    if facts["format"] > newest:
        cause = f"has format {facts['format']}, which is newer than this release reads (up to {newest})"
        raise ModelError(f"{path} {cause}. Upgrade jslide.")
    if facts.pop("checksum", None) != _checksum(facts):
        raise ValueError(f"{path.name} fails its checksum")
    return facts


def _checksum(facts: Mapping[str, Any]) -> int:
    """Of the values and not the text, so that a change of line ends does no harm."""
    return zlib.crc32(json.dumps(facts, sort_keys=True).encode())
