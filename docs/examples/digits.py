"""A 2-D convolutional encoder (NNX) on scikit-learn's digits, under a plain softmax and a sampled one.

Ten labels need no sampling: this shows the swap itself. The two steps differ in three lines.

python docs/examples/digits.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jslide

LABELS, WIDTH, BATCH = 10, 64, 4


class Model(nnx.Module):
    def __init__(self, sampled: bool, schedule: optax.Schedule, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.second = nnx.Conv(16, 16, (3, 3), strides=2, rngs=rngs)
        self.linear = nnx.Linear(4 * 4 * 16, WIDTH, rngs=rngs)
        if sampled:
            sampler = jslide.SharedSampler(LABELS, negatives=4, tables=1)
            self.head = jslide.SampledHead(
                LABELS, WIDTH, jslide.RowAdam(schedule), sampler=sampler, rngs=rngs
            )
        else:
            self.head = nnx.Linear(WIDTH, LABELS, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        maps = nnx.relu(self.second(nnx.relu(self.first(images))))
        return self.linear(maps.reshape(len(images), -1))


@jax.jit
def full_step(model: Model, optimizer: nnx.Optimizer, images: jax.Array, digits: jax.Array) -> tuple:
    def loss(model: Model) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.head(model(images)), digits).mean()

    gradients = nnx.grad(loss)(model)
    optimizer.update(model, gradients)
    return model, optimizer


@jax.jit
def sampled_step(model: Model, optimizer: nnx.Optimizer, images: jax.Array, digits: jax.Array) -> tuple:
    def loss(model: Model) -> tuple:
        return model.head.loss(model(images), digits)

    gradients, update = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    model.head.update(update)
    return model, optimizer


@jax.jit
def predict(model: Model, images: jax.Array) -> jax.Array:
    if isinstance(model.head, jslide.SampledHead):
        return model.head.top_k(model(images), 1)[0][:, 0]
    return jnp.argmax(model.head(model(images)), axis=1)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(arguments)

    data = load_digits()
    images, digits = (data.images[..., None] / 16).astype(np.float32), data.target
    train, test = train_test_split(np.arange(len(digits)), test_size=497, random_state=0, stratify=digits)
    schedule = optax.linear_schedule(3e-3, 0, given.epochs * len(train) // BATCH)

    @jax.jit(static_argnums=0)
    def start(sampled: bool) -> tuple:
        model = Model(sampled, schedule, nnx.Rngs(given.seed))
        return model, nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)

    results = {}
    for kind, step in (("sampled", sampled_step), ("full", full_step)):
        model, optimizer = start(kind == "sampled")
        rng = np.random.default_rng(given.seed)
        for _ in range(given.epochs):
            for rows in rng.permutation(train).reshape(-1, BATCH):
                model, optimizer = step(model, optimizer, images[rows], digits[rows])
            if kind == "sampled":
                model.head.rebuild()
        results[kind] = 100 * np.mean(np.asarray(predict(model, images[test])) == digits[test])
        print(f"digits, {kind}: test accuracy {results[kind]:.2f}", flush=True)
    return results


if __name__ == "__main__":
    main()
