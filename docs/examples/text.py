"""A 1-D convolutional encoder (NNX) reads a WordNet gloss, and names the synsets that it is linked to.

python -m jslide.data.wordnet /usr/share/wordnet data/wordnet
python docs/examples/text.py data/wordnet
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from corpus import batches, number, pad, read_splits
from flax import nnx

import jslide


class Encoder(nnx.Module):
    """A convolution over the words gives each a correction and a weight in the sum."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.convolution = nnx.Conv(width, width, 3, rngs=rngs)
        self.out = nnx.Linear(width, width + 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, vectors: jax.Array, mask: jax.Array) -> jax.Array:
        out = self.out(nnx.relu(self.convolution(vectors)))
        return jnp.sum((vectors + 0.1 * out[..., 1:]) * nnx.sigmoid(out[..., :1]), 1, where=mask[..., None])


class Model(nnx.Module):
    def __init__(
        self, words: int, sampler: jslide.Sampler, labels: int, steps: int, given: argparse.Namespace
    ) -> None:
        rngs = nnx.Rngs(given.seed)
        rows = jslide.RowAdam(optax.linear_schedule(given.rate, 0, steps), eps=1e-5)
        chain = optax.chain(
            optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(3e-4, 0, steps))
        )
        self.words = jslide.RowTable(words, given.width, rows, rngs=rngs)
        self.encoder = Encoder(given.width, rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.optimizer = nnx.Optimizer(self.encoder, chain, wrt=nnx.Param)
        self.head = jslide.SampledHead(labels, given.width, rows, sampler=sampler, rngs=rngs)


@jax.jit(donate_argnums=0)
def train_step(model: Model, words: jax.Array, labels: jax.Array) -> Model:
    def loss(encoder: Encoder, vectors: jax.Array, dropout: nnx.Dropout) -> tuple:
        return model.head.loss(dropout(encoder(vectors, words >= 0)), labels)

    gradient = nnx.grad(loss, argnums=(0, 1), has_aux=True)
    (of_encoder, of_vectors), update = gradient(model.encoder, model.words(words), model.dropout)
    model.optimizer.update(model.encoder, of_encoder)
    model.words.update(model.words.gradient(words, of_vectors))
    model.head.update(update)
    return model


@jax.jit
def predict(model: Model, words: jax.Array) -> jax.Array:
    return model.head.top_k(model.encoder(model.words(words), words >= 0), 5)[0]


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["sampled", "full"])
    parser.add_argument("--rate", type=float, default=3e-3)
    sizes = {
        "width": 256,
        "length": 48,
        "places": 8,
        "batch": 512,
        "negatives": 7168,
        "epochs": 10,
        "seed": 0,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args(arguments)

    splits = read_splits(given.folder)
    word_ids = number(row.words for row in splits["train"])
    label_ids = number(row.labels for rows in splits.values() for row in rows)
    words = {
        name: pad([[word_ids[word] for word in row.words if word in word_ids] for row in rows], given.length)
        for name, rows in splits.items()
    }
    truth = {name: [[label_ids[x] for x in row.labels] for row in rows] for name, rows in splits.items()}
    labels, steps = len(label_ids), given.epochs * len(batches(words["train"], given.batch))
    samplers = {"sampled": jslide.SharedSampler(labels, given.negatives), "full": jslide.FullSampler(labels)}

    start = jax.jit(lambda sampler: Model(len(word_ids), sampler, labels, steps, given), static_argnums=0)
    results = {}
    for kind in [given.only] if given.only else samplers:
        model, rng = start(samplers[kind]), np.random.default_rng(given.seed)
        for _ in range(given.epochs):
            # A row with more labels than places gets another choice of them in each epoch.
            chosen = [rng.permutation(ids) if len(ids) > given.places else ids for ids in truth["train"]]
            order = rng.permutation(len(chosen))
            inputs = batches(words["train"][order], given.batch)
            for step, targets in enumerate(batches(pad(chosen, given.places)[order], given.batch)):
                if step % 50 == 0:
                    model.head.rebuild()
                model = train_step(model, inputs[step], targets)
        active = given.batch * given.places + given.negatives if kind == "sampled" else labels
        line = f"text, {kind}: at most {active:,} of {labels:,} labels a step"
        for name in ("held out", "test"):
            best = np.concatenate([predict(model, batch) for batch in batches(words[name], given.batch)])
            hits = np.array([np.isin(ids, true) for ids, true in zip(best, truth[name], strict=False)])
            results[kind] = 100 * hits[:, 0].mean()
            line += f"; {name} P@1 {results[kind]:.2f}, P@5 {100 * hits.mean():.2f}"
        print(line, flush=True)
    return results


if __name__ == "__main__":
    main()
