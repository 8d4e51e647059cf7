"""Mining's recall on a trained model, and its time and recall on synthetic vectors of many labels.

    python experiments/mining.py MODEL_DIR TEST_FILE [--labels 100000 ...] [--rows 1000000]

The model has a tuned encoder. Recall is of each row's exact best 16, in percent, and times include hashing
but not compiling. The synthetic labels come in groups of 16, each with the cosines to its rows that a
test row has to its best 16. Each measurement prints one JSON line.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jslide
from jslide.data.sources import read_labelled
from jslide.io.matrices import unit
from jslide.lsh import mining
from jslide.ops.label_vectors import directions

BEST, ROW_COSINE = 16, 0.95  # the second is with its group's centre
PROBES = 14  # the buckets read of a cross-polytope table. SimHash reads one of each, so it gets more tables


def recall(found: Any, exact: Any) -> float:
    return round(100 * float((found[:, :, None] == exact[:, None]).any(axis=1).mean()), 1)


def on_real(hidden: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Gives the cosines of each row's best."""
    none, key = np.full(len(hidden), -1), jax.random.key(0)
    exact = np.asarray(jslide.mine_negatives(hidden, labels, none, BEST, method="exact"))
    cosines, usual = np.einsum("rd,rkd->rk", hidden, labels[exact]), mining.default_family(len(labels))
    for family in (usual, jslide.SimHash(PROBES * usual.tables, round(math.log2(usual.buckets)))):
        found = jslide.mine_negatives(hidden, labels, none, BEST, method="tables", key=key, family=family)
        union = np.asarray(
            mining.bucket_union(family, mining.hash_labels(family, key, labels, hidden), hidden)
        )
        scored = np.mean([len(np.unique(row[row != jslide.PAD])) for row in union])
        line = {"data": "real", "labels": len(labels), "family": repr(family), "recall": recall(found, exact)}
        line |= {"scored_percent": round(100 * scored / len(labels), 2)}
        print(
            json.dumps(line | {"cosines": cosines.mean(axis=0)[[0, -1]].astype(float).round(3).tolist()}),
            flush=True,
        )
    return cosines


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def synthetic(cosines: jax.Array, rows: int, labels: int, width: int) -> tuple[jax.Array, jax.Array]:
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 4)
    centres = directions(jax.random.normal(keys[0], (labels // BEST, width)))

    def near(key: jax.Array, groups: jax.Array, cosine: Any) -> jax.Array:
        away = jax.random.normal(key, (len(groups), width), jnp.bfloat16) / math.sqrt(width)
        return (cosine * centres[groups] + jnp.sqrt(1 - cosine**2) * away).astype(jnp.bfloat16)

    each = jnp.resize(cosines, (labels, 1)).clip(0, ROW_COSINE) / ROW_COSINE
    order = jax.random.permutation(keys[3], labels)
    hidden = near(keys[1], jnp.arange(rows) % len(centres), ROW_COSINE)
    return hidden, near(keys[2], order // BEST, each[order])


def compiled(method: str, rows: int, labels: int, width: int) -> Any:
    def mine(hidden: jax.Array, vectors: jax.Array) -> jax.Array:
        return jslide.mine_negatives(hidden, vectors, jnp.full(rows, -1), BEST, method=method)

    return (
        jax.jit(mine)
        .lower(*(jax.ShapeDtypeStruct((n, width), jnp.bfloat16) for n in (rows, labels)))
        .compile()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--labels", nargs="*", type=int, default=[20_000, 50_000, 10**5, 10**6, 10**7])
    parser.add_argument("--rows", type=int, default=1_000_000)
    given = parser.parse_args()
    model = jslide.load(given.model, ranker=False)
    labels = model.label_vectors()
    cases = [(m, given.rows, n) for n in given.labels for m in ("tables", "exact")]
    with ThreadPoolExecutor() as pool:
        programs = {case: pool.submit(compiled, *case, labels.shape[1]) for case in cases}
        cosines = on_real(unit(model.encode(read_labelled(given.file, model.schema).unlabelled)), labels)
    for count in given.labels:
        vectors, found = jax.block_until_ready(synthetic(cosines, given.rows, count, labels.shape[1])), []
        line = {
            "data": "synthetic",
            "labels": count,
            "rows": given.rows,
            "family": repr(mining.default_family(count)),
        }
        for method in ("tables", "exact"):
            began = time.perf_counter()
            found.append(jax.block_until_ready(programs[method, given.rows, count].result()(*vectors)))
            line[f"{method}_seconds"] = round(time.perf_counter() - began, 3)
        print(
            json.dumps(line | {"recall": recall(*found), "device": jax.devices()[0].device_kind}), flush=True
        )


if __name__ == "__main__":
    main()
