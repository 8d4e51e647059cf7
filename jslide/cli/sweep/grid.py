"""From `key=value,value` to one job for each combination."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jslide.config.files import parse_value, split_assignment
from jslide.config.keys import Config, check_value
from jslide.errors import ConfigError

_MOST_JOBS = 10_000
_VALUE = re.compile(r"""\s*(?:\[[^\]]*\]|"[^"]*"|'[^']*')\s*|[^,]*""")
_PLAIN_NAME = re.compile(r"[a-z0-9_=,.+-]{1,120}")


class Point(NamedTuple):
    values: dict[str, Any]  # of the grid's keys
    settings: dict[str, Any]  # all that the job is given
    failure: str | None  # why these values cannot be combined

    @property
    def name(self) -> str:
        """Of its folder: the same in any grid with these keys, and never that of another point."""
        shown = {
            key: "x".join(map(str, v)) if isinstance(v, list) else show(v) for key, v in self.values.items()
        }
        name = ",".join(f"{key}={shown[key]}" for key in sorted(shown))
        if _PLAIN_NAME.fullmatch(name) and not any(
            isinstance(self.values[k], list) for k in shown.keys() - {"hidden"}
        ):
            return name
        digest = hashlib.sha256(json.dumps(self.values, sort_keys=True).encode()).hexdigest()[:10]
        return f"{re.sub(r'[^A-Za-z0-9_=,.+-]', '_', name)[:120]}-{digest}"


def show(value: Any) -> str:
    if value is None:
        return "auto"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def expand(axes: Sequence[str], base: Mapping[str, Any]) -> list[Point]:
    """A bad value is refused. Good ones that cannot be combined give a point with an error."""
    grid: dict[str, list[Any]] = {}
    for key, text in map(split_assignment, axes):
        if key in grid:
            raise ConfigError(f"the grid has {key} twice. List its values once, as in {key}=A,B.")
        if key in ("out", "devices"):
            raise ConfigError(
                f"{key} cannot be in the grid: each job gets one device, and a folder in --out."
            )
        grid[key] = [
            json.loads(json.dumps(check_value(key, parse_value(key, part)))) for part in _split(text)
        ]
    if (count := math.prod(map(len, grid.values()))) > _MOST_JOBS:
        raise ConfigError(f"the grid has {count:,} jobs, and the most is {_MOST_JOBS:,}. Split it.")
    points = [_point(dict(zip(grid, row, strict=True)), base) for row in itertools.product(*grid.values())]
    if all(point.failure for point in points):
        raise ConfigError(points[0].failure)
    return list({point.name: point for point in points}.values())


def _point(values: dict[str, Any], base: Mapping[str, Any]) -> Point:
    try:
        checked = Config.from_settings({**base, **values}).settings()
    except ConfigError as error:
        return Point(values, {}, str(error))
    return Point(values, {key: checked[key] for key in {**base, **values}}, None)


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, at = [], 0
    while at <= len(text):
        found = _VALUE.match(text, at)
        assert found
        if text[found.end() : found.end() + 1] not in ("", ","):
            raise ConfigError(f"the values {text!r} need commas between them, as in [128],[256].")
        parts.append(found[0].strip())
        at = found.end() + 1
    return parts
