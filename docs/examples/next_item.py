"""SASRec (NNX) recommends the next item. An item's vector is its title, through a tower, plus an embedding.

    python docs/examples/next_item.py data/amazon-beauty

The folder has sequences.txt, whose lines are a user and item ids from 1, oldest first; and items.tsv, with
a header and the title in its last column. A user's last item is the test, and the one before it validates.
All items are ranked, first with the user's past ones hidden, and then with none hidden.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from corpus import batches, number, pad
from flax import nnx

import jslide


class Tower(nnx.Module):
    """From item ids to the sum of their titles' word vectors, over the root of their number."""

    def __init__(self, titles: np.ndarray, width: int, rngs: nnx.Rngs) -> None:
        self.titles = nnx.Variable(jnp.asarray(titles))
        self.words = nnx.Embed(
            int(titles.max()) + 1, width, embedding_init=nnx.initializers.normal(0.02), rngs=rngs
        )

    def __call__(self, ids: jax.Array) -> jax.Array:
        words = self.titles[...][ids]
        present = (words >= 0)[..., None] & (ids >= 0)[..., None, None]
        return jnp.sum(self.words(words) * present, axis=-2) / jnp.sqrt(1 + present.sum(axis=-2))


class Block(nnx.Module):
    def __init__(self, width: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
        self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.drop = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norms[0](x + self.drop(self.attention(x, mask=nnx.make_causal_mask(x[..., 0]))))
        return self.norms[1](x + self.drop(self.down(nnx.gelu(self.up(x)))))


class SASRec(nnx.Module):
    def __init__(self, titles: np.ndarray, head: jslide.SampledHead, given: Any, rngs: nnx.Rngs) -> None:
        self.head, self.tower = head, nnx.data(Tower(titles, head.width, rngs) if given.titles else None)
        self.positions = nnx.Param(0.02 * jax.random.normal(rngs(), (given.length, head.width)))
        self.blocks = nnx.List(Block(head.width, given.dropout, rngs) for _ in range(given.layers))
        self.norm, self.drop = nnx.LayerNorm(head.width, rngs=rngs), nnx.Dropout(given.dropout, rngs=rngs)

    def __call__(self, items: jax.Array, embeddings: jax.Array) -> jax.Array:
        """Items go in as the same vectors that they are scored by."""
        x = self.drop(self.norm(embeddings + (self.tower(items) if self.tower else 0) + self.positions[...]))
        for block in self.blocks:
            x = block(x)
        return x


@nnx.jit
@nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
def train(state: Any, histories: jax.Array) -> Any:
    """Over [steps, batch, length + 1]."""
    (model, optimizer), items, following = state, histories[:, :-1], histories[:, 1:]

    def loss(model: SASRec, embeddings: jax.Array) -> tuple:
        return model.head.loss(model(items, embeddings), following, label_encoder=model.tower)

    (grads, rows_grad), update = nnx.grad(loss, argnums=(0, 1), has_aux=True)(model, model.head.table(items))
    model.head.update(update, model.head.table.gradient(items, rows_grad))
    optimizer.update(model, grads)
    return state


@nnx.jit
def recommend(model: SASRec, items: jax.Array, past: jax.Array) -> list[jax.Array]:
    hidden = model(items, model.head.table(items))[jnp.arange(len(items)), (items >= 0).sum(axis=1) - 1]
    return [model.head.top_k(hidden, 10, exclude=ids, label_encoder=model.tower)[0] for ids in (past, None)]


def score(model: SASRec, users: list[list[int]], length: int) -> list[dict[str, float]]:
    """Of each user's last item, from those before it."""
    inputs = (
        pad([user[:-1][-length:] for user in users], length),
        pad([u[:-1] for u in users], max(map(len, users))),
    )
    parts = [recommend(model, *part) for part in zip(*(batches(x, 1024) for x in inputs), strict=True)]
    ranked = np.concatenate(parts, axis=1)[:, : len(users)]
    return [jslide.ranking_metrics(ids, [user[-1] for user in users], ks=[10]) for ids in ranked]


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["sampled", "full"])
    parser.add_argument("--titles", action=argparse.BooleanOptionalAction, default=True)
    sizes = {
        "width": 128,
        "layers": 2,
        "length": 20,
        "batch": 256,
        "negatives": 2048,
        "epochs": 40,
        "seed": 0,
    }
    for name, default in (sizes | {"rate": 2e-3, "dropout": 0.5}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args(arguments)

    lines = (given.folder / "sequences.txt").read_text().splitlines()
    users = [[int(item) - 1 for item in line.split()[1:]] for line in lines]
    lines = (given.folder / "items.tsv").read_text("utf-8").splitlines()[1:]
    words = [re.findall(r"\w+", line.rpartition("\t")[2].lower()) for line in lines]
    ids, items = number(words, least=2), len(words)
    titles = pad([[ids[word] for word in title if word in ids] for title in words], 24)
    # A long history is cut into pieces, from its end.
    pieces = [
        u[max(0, end - given.length - 1) : end] for u in users for end in range(len(u) - 2, 1, -given.length)
    ]
    rng, histories = np.random.default_rng(given.seed), pad(pieces, given.length + 1)
    steps = batches(np.concatenate([rng.permutation(histories) for _ in range(given.epochs)]), given.batch)
    schedule = optax.warmup_cosine_decay_schedule(0, given.rate, len(steps) // 20, len(steps))
    samplers = {
        "sampled": jslide.SharedSampler(items, given.negatives, tables=0),
        "full": jslide.FullSampler(items),
    }

    @nnx.jit(static_argnums=0)
    def start(sampler: jslide.Sampler) -> Any:
        rngs, source = nnx.Rngs(given.seed), "both" if given.titles else "table"
        options = {
            "sampler": sampler,
            "label_vectors": source,
            "init_scale": 0.02,
        }
        head = jslide.SampledHead(items, given.width, jslide.RowAdam(schedule), rngs=rngs, **options)
        model = SASRec(titles, head, given, rngs)
        return model, nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)

    results = {}
    for kind in [given.only] if given.only else samplers:
        model, _ = train(start(samplers[kind]), steps)
        model.eval()
        line = f"next item, {kind}, recall@10 / nDCG@10"
        for name, held in (("validation", [user[:-1] for user in users]), ("test", users)):
            hidden, shown = score(model, held, given.length)
            line += "; {} {:.2f} / {:.2f}, or with none hidden {:.2f} / {:.2f}".format(
                name, *(scores[metric] for scores in (hidden, shown) for metric in ("recall@10", "ndcg@10"))
            )
            results[kind] = hidden["recall@10"]
        print(line, flush=True)
    return results


if __name__ == "__main__":
    main()
