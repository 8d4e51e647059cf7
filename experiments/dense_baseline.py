"""the baseline: time one full-softmax training step as a JAX user would write it.

    python experiments/dense_baseline.py [--features 135909 --labels 670091 --batch 256]

Sparse input -> ReLU -> full softmax, `optax.adam` on every parameter, one jitted and
donated step. Prints the median milliseconds per step with float32 and with bfloat16
matrix operands as JSON. Speed-ups are quoted against the faster of the two.
"""

from __future__ import annotations

import argparse
import functools
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

OPTIMIZER = optax.adam(1e-4)

Params = dict[str, jax.Array]
Batch = tuple[jax.Array, jax.Array, jax.Array]  # feature ids, their values, label ids


def loss(params: Params, batch: Batch, dtype: DTypeLike) -> jax.Array:
    feature_ids, values, label_ids = batch
    hidden = jax.nn.relu(jnp.einsum("bf,bfh->bh", values, params["w1"][feature_ids]) + params["b1"])
    logits = params["b2"] + jnp.einsum(
        "bh,nh->bn", hidden.astype(dtype), params["w2"].astype(dtype), preferred_element_type=jnp.float32
    )
    positive = jnp.einsum("bh,blh->bl", hidden, params["w2"][label_ids]) + params["b2"][label_ids]
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - positive.mean(axis=1))


@functools.partial(jax.jit, static_argnames="dtype", donate_argnums=(0, 1))
def step(
    params: Params, state: optax.OptState, batch: Batch, dtype: DTypeLike
) -> tuple[Params, optax.OptState]:
    updates, state = OPTIMIZER.update(jax.grad(loss)(params, batch, dtype), state)
    return optax.apply_updates(params, updates), state


def milliseconds_per_step(args: argparse.Namespace, dtype: DTypeLike) -> float:
    rng = np.random.default_rng(0)
    shapes = {
        "w1": (args.features, args.hidden),
        "b1": (args.hidden,),
        "w2": (args.labels, args.hidden),
        "b2": (args.labels,),
    }
    params = {n: 0.01 * jax.random.normal(jax.random.key(i), s) for i, (n, s) in enumerate(shapes.items())}
    state = OPTIMIZER.init(params)
    inputs = (args.batch, args.features_per_row)
    batches = [
        jax.device_put(
            (
                (args.features ** rng.random(inputs)).astype(np.int32) - 1,
                rng.random(inputs, np.float32),
                rng.integers(0, args.labels, (args.batch, args.labels_per_row), np.int32),
            )
        )
        for _ in range(args.steps)
    ]
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for batch in batches:
            params, state = step(params, state, batch, dtype)
        jax.block_until_ready(params)
        times.append((time.perf_counter() - start) / args.steps * 1e3)
    return float(np.median(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = dict(
        features=135_909,
        labels=670_091,
        hidden=128,
        batch=256,
        features_per_row=76,
        labels_per_row=5,
        steps=50,
    )
    for name, default in defaults.items():
        parser.add_argument("--" + name.replace("_", "-"), type=int, default=default)
    args = parser.parse_args()
    result = {
        f"{d.__name__}_ms": round(milliseconds_per_step(args, d), 3) for d in (jnp.float32, jnp.bfloat16)
    }
    print(json.dumps({"device": jax.devices()[0].device_kind, **vars(args), **result}))


if __name__ == "__main__":
    main()
