"""Time the exact top k against a matrix product with `lax.top_k`, on synthetic vectors. Prints one JSON line.

python experiments/top_k.py [--rows 256] [--labels 670091] [--width 128] [--k 5]

Both are timed on the same table, in bfloat16 (as a model on a GPU holds it for this) and in float32.
On a GPU the baseline multiplies in bfloat16 either way. The speed-up is over float32 logits, which jslide
gives too. The baseline's time with bfloat16 logits, whose ranks often tie, is reported beside it.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslide.ops.backend import current_backend, matmul_dtype
from jslide.ops.label_vectors import LabelVectors
from jslide.ops.top_k import best_labels


def milliseconds(function: Callable[..., Any], *arguments: jax.Array, calls: int) -> float:
    """The median of five runs of `calls` calls, after compilation."""
    jax.block_until_ready(function(*arguments))
    runs = []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready([function(*arguments) for _ in range(calls)])
        runs.append(1000 * (time.perf_counter() - start) / calls)
    return statistics.median(runs)


@functools.partial(jax.jit, static_argnames=("k", "logits_dtype"))
def baseline(hidden: jax.Array, table: jax.Array, k: int, logits_dtype: Any) -> Any:
    operands = hidden.astype(matmul_dtype()), table.astype(matmul_dtype())
    return jax.lax.top_k(jnp.einsum("bd,nd->bn", *operands, preferred_element_type=logits_dtype), k)


@functools.partial(jax.jit, static_argnames="k")
def true_ids(hidden: jax.Array, table: jax.Array, k: int) -> jax.Array:
    return jax.lax.top_k(jnp.einsum("bd,nd->bn", hidden, table.astype(jnp.float32), precision="highest"), k)[
        1
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in [("rows", 256), ("labels", 670_091), ("width", 128), ("k", 5), ("calls", 50)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    hidden = jax.random.normal(jax.random.key(0), (sizes.rows, sizes.width))
    vectors = jax.random.normal(jax.random.key(1), (sizes.labels, sizes.width))
    ours = jax.jit(lambda hidden, table: best_labels(hidden, LabelVectors(table), sizes.k, len(table)))
    report = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "backend": current_backend()}
    report |= vars(sizes)
    for dtype in ("bfloat16", "float32"):
        table = vectors.astype(dtype)
        timed = functools.partial(milliseconds, calls=sizes.calls)
        plain = {
            name: timed(functools.partial(baseline, k=sizes.k, logits_dtype=name), hidden, table)
            for name in ("float32", "bfloat16")
        }
        fused = timed(ours, hidden, table)
        report[f"{dtype}_table"] = {
            "baseline_ms_by_logits": {name: round(value, 4) for name, value in plain.items()},
            "jslide_ms": round(fused, 4),
            "speed_up": round(plain["float32"] / fused, 2),
            "same_ids_as_float32": float(np.mean(ours(hidden, table)[0] == true_ids(hidden, table, sizes.k))),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
