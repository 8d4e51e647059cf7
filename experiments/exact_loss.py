"""Time and memory of the exact loss with its gradients, beside Optax's cross-entropy on whole logits.

    python experiments/exact_loss.py [--rows 16384] [--labels 131072] [--width 1024] [--negatives 8192]

The vectors are synthetic; the labels follow Zipf's law. Every version multiplies in bfloat16 on a GPU, and
gives the gradients of the hidden vectors and of a float32 table. Memory is what the compiled program needs
beyond its arguments. "sampled" is the head's usual loss on the same batch.
"""

from __future__ import annotations

import argparse
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from top_k import milliseconds

import jslide
from jslide.ops.backend import matmul_dtype


def whole_logits(dtype: Any, hidden: jax.Array, head: jslide.SampledHead, targets: jax.Array) -> Any:
    def loss(hidden: jax.Array, table: jax.Array) -> jax.Array:
        operands = hidden.astype(matmul_dtype()), table.astype(matmul_dtype())
        logits = jnp.einsum("bd,nd->bn", *operands, preferred_element_type=dtype).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return jax.value_and_grad(loss, (0, 1))(hidden, head.table.weights[...])


def ours(exact: bool, hidden: jax.Array, head: jslide.SampledHead, targets: jax.Array) -> Any:
    (value, update), hidden_grad = jax.value_and_grad(head.loss, has_aux=True)(hidden, targets, exact=exact)
    return value, (hidden_grad, update.table.values)


def plain(hidden: jax.Array, head: jslide.SampledHead, targets: jax.Array, **options: float) -> Any:
    def loss(hidden: jax.Array, table: jax.Array) -> jax.Array:
        return jslide.linear_cross_entropy(hidden.astype(matmul_dtype()), table, targets, **options)

    return jax.value_and_grad(loss, (0, 1))(hidden, head.table.weights[...])


VERSIONS = {
    "optax": functools.partial(whole_logits, jnp.float32),
    "optax, bfloat16 logits": functools.partial(whole_logits, jnp.bfloat16),
    "linear_cross_entropy": plain,
    "every option": functools.partial(plain, label_smoothing=0.1, z_loss=1e-4, softcap=30.0),
    "exact": functools.partial(ours, True),
    "sampled": functools.partial(ours, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"rows": 16_384, "labels": 131_072, "width": 1024, "negatives": 8192}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes, keys = parser.parse_args(), jax.random.split(jax.random.key(0))
    sampler = jslide.LogUniformSampler(sizes.labels, sizes.negatives)
    head = jslide.SampledHead(
        sizes.labels, sizes.width, None, rngs=keys[0], scale=None, sampler=sampler, init_scale=0.05
    )
    targets = (sizes.labels + 1) ** np.random.default_rng(0).random(sizes.rows) - 1
    arguments = jax.random.normal(keys[1], (sizes.rows, sizes.width)), head, jnp.asarray(targets, jnp.int32)
    wanted = None
    for name, version in VERSIONS.items():
        program = jax.jit(version).lower(*arguments).compile()
        memory, (value, gradients) = program.memory_analysis(), program(*arguments)
        wanted = wanted or gradients
        line = {
            "version": name,
            "ms": round(milliseconds(program, *arguments, calls=4), 2),
            "gb": round((memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e9, 2),
            "loss": round(float(value), 4),
        }
        if name not in ("sampled", "every option"):
            pairs = zip(gradients, wanted, strict=True)
            line["gradient_errors"] = [
                round(float(optax.tree.norm(a[: len(b)] - b) / optax.tree.norm(b)), 4) for a, b in pairs
            ]
        print(json.dumps(vars(sizes) | line | {"device": jax.devices()[0].device_kind}), flush=True)


if __name__ == "__main__":
    main()
