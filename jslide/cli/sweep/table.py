"""A sweep's results: a row for each combination of settings, with the mean and spread over its seeds."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from jslide.cli.sweep.grid import Point, show
from jslide.io.writers import csv_cell

_PRINTED = ("p@1", "p@3", "p@5", "train_seconds")


def summarize(points: Sequence[Point], results: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """`results` are by their point's name. A spread is the sample standard deviation, None for one run."""
    groups: dict[tuple[tuple[str, str], ...], list[Point]] = {}
    for point in points:
        setting = tuple((key, show(value)) for key, value in point.values.items() if key != "seed")
        groups.setdefault(setting, []).append(point)
    found = (key for result in results.values() for key in result)
    metrics = list(
        dict.fromkeys(key for key in found if "@" in key or key.endswith(("_f1", "train_seconds")))
    )
    rows = []
    for setting, group in groups.items():
        done = [results[point.name] for point in group if point.name in results]
        row: dict[str, Any] = {**dict(setting), "jobs": len(group), "finished": len(done)}
        row["scored"] = " and ".join(dict.fromkeys(result["scored"] for result in done))
        for key in metrics:
            values = [result[key] for result in done if key in result]
            row[key] = round(statistics.fmean(values), 4) if values else None
            row[f"{key}_std"] = round(statistics.stdev(values), 4) if len(values) > 1 else None
        rows.append(row)
    return rows


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return csv_cell(value) if isinstance(value, str) else "" if value is None else str(value)

    return "".join(",".join(map(cell, line)) + "\n" for line in (rows[0], *(row.values() for row in rows)))


def as_text(rows: Sequence[Mapping[str, Any]]) -> str:
    keys = list(rows[0])[: list(rows[0]).index("jobs")]
    lines = [[*keys, "finished", *_PRINTED, "scored"]]
    for row in rows:
        figures = [_figure(row.get(key), row.get(f"{key}_std")) for key in _PRINTED]
        lines.append(
            [*(row[key] for key in keys), f"{row['finished']}/{row['jobs']}", *figures, row["scored"]]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _figure(mean: float | None, spread: float | None) -> str:
    return "-" if mean is None else f"{mean:.2f}" + ("" if spread is None else f" ± {spread:.2f}")
