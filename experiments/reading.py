"""Time and peak host memory of reading synthetic data. Prints one JSON line for each read (Linux).

    python experiments/reading.py xmc [--fraction 1.0] [--threads 1 4 16]
    python experiments/reading.py csv [--rows 5000000 --tags 500000]
    python experiments/reading.py write-csv FILE [--rows 5000000 --tags 500000 --seed 0]

`xmc` reads Amazon-670K-shaped text at a tenth of the rows and at all of them, then from the cache. `csv` does
the same for a table of titles and tags, with the command's defaults: TF-IDF and subwords. Each read has a new
process, with the file in the page cache. `added_mb` is its peak resident memory less what it held after its
imports. `serial_seconds` is the CPU time of the thread that feeds the others: more cores cannot shorten it.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from shaped import SHAPES, write_shaped

from jslide.config import Config
from jslide.data.sources import read_training
from jslide.io import cache, parallel
from jslide.io.matrices import offsets_of

WORDS = 300_000
CHUNK_ROWS = 250_000
GROUP_SIZE = 10  # the tags of a row all come from one group
OWNED = 3  # words that each tag owns


def write_titles(path: Path, rows: int = 5_000_000, tags: int = 500_000, seed: int = 0) -> None:
    """A learnable CSV with the columns id, title and tags. Two seeds give a training and a test file.

    A row has 1 to 3 tags and 5 to 12 words: four that its tags own, and a Zipf background.
    """
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    digits = np.unravel_index(np.arange(WORDS), (len(syllables),) * 3)
    words = pc.binary_join_element_wise(*(pa.array(syllables).take(digit) for digit in digits), "")
    names = pa.array([f"tag-{tag}" for tag in range(tags)])
    owns = np.random.default_rng(tags).integers(WORDS, size=(tags, OWNED))
    schema = pa.schema({"id": pa.int64(), "title": pa.string(), "tags": pa.string()})
    with pyarrow.csv.CSVWriter(path, schema) as writer:
        for start in range(0, rows, CHUNK_ROWS):
            rng, size = np.random.default_rng([seed, start]), min(CHUNK_ROWS, rows - start)
            first = (rng.random((size, 1)) ** 1.5 * tags).astype(np.int64)
            chosen = (first // GROUP_SIZE * GROUP_SIZE + (first + np.arange(3)) % GROUP_SIZE) % tags
            count = rng.integers(1, 4, size)
            owners = np.take_along_axis(chosen, rng.integers(count[:, None], size=(size, 4)), axis=1)
            background = (WORDS ** rng.random((size, 8))).astype(np.int64) - 1
            title = np.hstack([owns[owners, rng.integers(OWNED, size=(size, 4))], background])
            titles = _joined(words, title, rng.integers(5, 13, size), " ")
            columns = [np.arange(start, start + size), titles, _joined(names, chosen, count, ",")]
            writer.write(pa.record_batch(columns, schema))


def _joined(names: pa.Array, ids: np.ndarray, lengths: np.ndarray, separator: str) -> pa.Array:
    used = ids[np.arange(ids.shape[1]) < lengths[:, None]]
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets_of(lengths), names.take(used)), separator)


def _memory_mb(key: str) -> float:
    # Unlike getrusage's peak, this one is not inherited from the parent process.
    found = re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def _read(path: Path, use_cache: bool, threads: int) -> dict[str, Any]:
    parallel.MAX_THREADS = threads
    before, wall, cpu = _memory_mb("VmRSS"), time.perf_counter(), time.process_time()
    serial = time.thread_time()
    data, schema = read_training(path, Config(cache=use_cache))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    serial = time.thread_time() - serial
    cache.wait_for_writes()
    arrays = [array for m in (data.features, data.labels) for array in (m.data, m.indices, m.indptr)]
    file_mb = path.stat().st_size / 1e6
    return {
        "threads": parallel.thread_count(),
        "rows": data.features.shape[0],
        "features": schema.features,
        "labels": schema.labels,
        "file_mb": file_mb,
        "seconds": wall,
        "cpu_seconds": cpu,
        "serial_seconds": serial,
        "mb_per_second": file_mb / wall,
        "csr_mb": sum(array.nbytes for array in arrays) / 1e6,
        "peak_mb": _memory_mb("VmHWM"),
        "added_mb": _memory_mb("VmHWM") - before,
    }


def _report(case: str, figures: dict[str, Any]) -> None:
    print(json.dumps({"case": case, **{key: round(value, 2) for key, value in figures.items()}}), flush=True)


def measure(case: str, path: Path, use_cache: bool, threads: int) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(_read, path, use_cache, threads).result()
    _report(case, figures)
    return figures


def measure_growth(write: Callable[[Path, float], None], suffix: str, threads: Sequence[int]) -> None:
    """`write` takes a path and a share of the rows."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JSLIDE_CACHE_DIR"] = folder
        small, large = Path(folder, f"small{suffix}"), Path(folder, f"large{suffix}")
        write(large, 1.0)
        write(small, 0.1)
        for count in threads:
            one, ten = measure("1x rows", small, False, count), measure("10x rows", large, False, count)
            ratios = {f"{key}_ratio": ten[key] / one[key] for key in ("seconds", "cpu_seconds")}
            slope = (ten["added_mb"] - one["added_mb"]) / (ten["csr_mb"] - one["csr_mb"])
            _report("growth", {"threads": ten["threads"], **ratios, "memory_per_csr_byte": slope})
        for state in ("cold", "warm"):
            measure(f"10x rows, {state} cache", large, True, threads[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    xmc, csv, write_csv = (commands.add_parser(name) for name in ("xmc", "csv", "write-csv"))
    xmc.add_argument("--fraction", type=float, default=1.0, help="share of the benchmark's rows at 10x")
    write_csv.add_argument("file", type=Path)
    write_csv.add_argument("--seed", type=int, default=0)
    for command in (xmc, csv):
        command.add_argument("--threads", type=int, nargs="+", default=[parallel.MAX_THREADS])
    for command in (csv, write_csv):
        command.add_argument("--rows", type=int, default=5_000_000)
        command.add_argument("--tags", type=int, default=500_000)
    args = parser.parse_args()
    if args.command == "write-csv":
        write_titles(args.file, args.rows, args.tags, args.seed)
    elif args.command == "csv":
        measure_growth(
            lambda path, share: write_titles(path, int(args.rows * share), args.tags), ".csv", args.threads
        )
    else:
        shape = SHAPES["amazon-670k"]
        measure_growth(
            lambda path, share: write_shaped(shape, path, args.fraction * share), ".txt", args.threads
        )


if __name__ == "__main__":
    main()
