"""Measure serving a saved model: load time, memory, and latency, exact and through the hash tables.

python experiments/serving.py MODEL_DIR FILE

FILE has labelled rows. Prints one JSON line. Set JAX_PLATFORMS=cpu to measure a CPU on a machine with a card.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jslide.cli.jax_setup import prepare_jax
from jslide.cli.process import run_command
from jslide.data.sources import read_labelled
from jslide.inference.metrics import Scorer
from jslide.io.parallel import thread_count

K = 5


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def memory() -> dict[str, int]:
    """In MB, on Linux. Mapped pages are shared between processes, and the system may drop them."""
    status = Path("/proc/self/status")
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines()) if status.exists() else {}
    names = {"private": "RssAnon", "mapped": "RssFile", "peak": "VmHWM"}
    return {name: int(fields[key].split()[0]) * 1024 // 10**6 for name, key in names.items() if key in fields}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", metavar="MODEL_DIR")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--neighbours", type=int, help="rows that vote (default: as trained; 0: the network alone)"
    )
    arguments = parser.parse_args()
    prepare_jax(cache=False)
    start = time.perf_counter()
    import jax

    from jslide.inference.model import load

    report: dict[str, Any] = {"device": jax.devices()[0].device_kind, "cores": thread_count()}
    report["import_s"] = round(time.perf_counter() - start, 2)
    seconds, model = timed(load, arguments.model, neighbours=arguments.neighbours)
    report |= {"load_s": round(seconds, 3), "memory_mb_after_load": memory()}
    report["weights_mb"] = sum(array.nbytes for array in model.weights.values()) // 10**6
    report["vote_mb"] = sum(array.nbytes for array in model.extras.values()) // 10**6
    report["neighbours"] = model.settings.get("neighbours") or 0
    data = read_labelled(arguments.file, model.schema)
    rows = data.features.shape[0]
    report |= {"labels": model.architecture.labels, "width": model.architecture.hidden[-1], "rows": rows}
    sample = data.features[np.resize(np.random.default_rng(0).permutation(rows), 1000)]

    found = {}
    for search in ("exact", "tables"):
        first = timed(model.predict, sample[:1], K, search=search)[0]  # compiles, and builds the tables
        one = [timed(model.predict, sample[row], K, search=search)[0] for row in range(100)]
        many = [timed(model.predict, sample, K, search=search)[0] for _ in range(4)][1:]
        found[search] = model.predict(data.features, K, search=search)[0]
        scorer = Scorer((1, K), model.label_counts, model.training_rows)
        scorer.add(found[search], data.labels)
        report[search] = {
            "first_call_s": round(first, 2),
            "ms_1_row": round(1000 * statistics.median(one), 2),
            "ms_1000_rows": round(1000 * statistics.median(many), 1),
            **{name: round(scorer.result()[name], 2) for name in ("p@1", f"p@{K}")},
            "memory_mb": memory(),
        }
    kept = (found["exact"][:, :, None] == found["tables"][:, None, :]).any(axis=2)
    report["recall_against_exact"] = {f"top_{k}": round(100 * kept[:, :k].mean(), 2) for k in (1, K)}
    report["speed_up"] = {
        name: round(report["exact"][f"ms_{name}"] / report["tables"][f"ms_{name}"], 2)
        for name in ("1_row", "1000_rows")
    }
    print(json.dumps(report))


if __name__ == "__main__":
    run_command(main)
