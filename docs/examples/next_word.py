"""A small Transformer (Linen) predicts the next word of WordNet's glosses, with tied tables, under `scan`.

python -m jslide.data.wordnet /usr/share/wordnet data/wordnet
python docs/examples/next_word.py data/wordnet
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from corpus import batches, number, read_splits

import jslide

END = "</s>"
REBUILD_STEPS = 50


class Transformer(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, vectors: jax.Array) -> jax.Array:
        width, causal = vectors.shape[-1], nn.make_causal_mask(vectors[..., 0], dtype=bool)
        x = nn.LayerNorm()(vectors) + self.param(
            "places", nn.initializers.normal(0.5), (1, *vectors.shape[1:])
        )
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=causal)
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
        return nn.Dense(width)(nn.LayerNorm()(x))


@jax.jit(static_argnums=(0, 1), donate_argnums=2)
def train(encoder: nn.Module, chain: optax.GradientTransformation, state: Any, texts: jax.Array) -> Any:
    """`texts` is [rebuilds, steps, batch, time + 1]."""

    def step(state: Any, text: jax.Array) -> tuple[Any, None]:
        (params, moments, head), words, following = state, text[:, :-1], text[:, 1:]

        def loss(params: Any, vectors: jax.Array) -> tuple:
            return head.loss(encoder.apply(params, vectors), following, mask=following >= 0)

        (of_params, of_vectors), update = jax.grad(loss, (0, 1), has_aux=True)(params, head.table(words))
        head.update(update, head.table.gradient(words, of_vectors))
        changes, moments = chain.update(of_params, moments, params)
        return (optax.apply_updates(params, changes), moments, head), None

    def stretch(state: Any, texts: jax.Array) -> tuple[Any, None]:
        state[2].rebuild()
        return jax.lax.scan(step, state, texts)

    return jax.lax.scan(stretch, state, texts)[0]


@jax.jit(static_argnums=0)
def totals(encoder: nn.Module, params: Any, head: jslide.SampledHead, text: jax.Array) -> jax.Array:
    """The words to predict, those predicted rightly, and their cross-entropy over the whole vocabulary."""
    hidden, following = encoder.apply(params, head.table(text[:, :-1])), text[:, 1:]
    count = jnp.sum(following >= 0, dtype=jnp.float32)
    right = jnp.sum(head.top_k(hidden, 1)[0][..., 0] == following, dtype=jnp.float32)
    return jnp.stack([count, right, count * head.loss(hidden, following, exact=True)[0]])


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["sampled", "full"])
    parser.add_argument("--rate", type=float, default=3e-3)
    sizes = {"width": 256, "layers": 2, "length": 32, "batch": 32, "negatives": 4096, "epochs": 3, "seed": 0}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args(arguments)

    # Words seen once are left out of the vocabulary: they are read as zeros, and neither learned nor scored.
    splits = read_splits(given.folder)
    ids = number(([*row.words, END] for row in splits["train"]), least=2)
    texts = {}
    for name, rows in splits.items():
        stream = np.array([ids.get(word, -1) for row in rows for word in (END, *row.words)], np.int32)
        stream = np.pad(stream, (0, given.length), constant_values=-1)
        texts[name] = np.lib.stride_tricks.sliding_window_view(stream, given.length + 1)[:: given.length]
    rng = np.random.default_rng(given.seed)
    shuffled = np.concatenate([rng.permutation(texts["train"]) for _ in range(given.epochs)])
    stretches = batches(shuffled, REBUILD_STEPS * given.batch)
    stretches = stretches.reshape(-1, REBUILD_STEPS, given.batch, given.length + 1)
    labels, steps = len(ids), len(stretches) * REBUILD_STEPS
    samplers = {"sampled": jslide.SharedSampler(labels, given.negatives), "full": jslide.FullSampler(labels)}

    schedule = functools.partial(
        optax.warmup_cosine_decay_schedule, 0, warmup_steps=steps // 20, decay_steps=steps
    )
    encoder = Transformer(given.layers)
    rows = jslide.RowAdam(schedule(given.rate), eps=1e-6, weight_decay=0.01)
    chain = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule(given.rate / 3), weight_decay=0.1)
    )
    first, second = jax.random.split(jax.random.key(given.seed))

    @jax.jit(static_argnums=0)
    def start(sampler: jslide.Sampler) -> Any:
        params = encoder.init(first, jnp.zeros((1, given.length, given.width)))
        head = jslide.SampledHead(labels, given.width, rows, sampler=sampler, scale=16, rngs=second)
        return params, chain.init(params), head

    results = {}
    for twin in [given.only] if given.only else samplers:
        params, _, head = train(encoder, chain, start(samplers[twin]), stretches)
        active = given.batch * given.length + given.negatives if twin == "sampled" else labels
        line = f"next word, {twin}: at most {active:,} of {labels:,} labels a step"
        for name in ("held out", "test"):
            parts = [totals(encoder, params, head, batch) for batch in batches(texts[name], given.batch)]
            count, right, entropy = np.sum(parts, axis=0)
            results[twin] = 100 * right / count
            line += f"; {name} accuracy {results[twin]:.2f}, perplexity {np.exp(entropy / count):.1f}"
        print(line, flush=True)
    return results


if __name__ == "__main__":
    main()
