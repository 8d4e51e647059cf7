"""P@1 and the softmax mass found, against the size of the active set, for LSH and for uniform draws.

    python experiments/sampling.py data/wordnet [--percents 1 2.5 5 10]

The batch is small, so that its true labels leave room for negatives in 1% of the labels. The vote is off.
The mass is the share of a test row's softmax over its negatives that lies in one active set's drawn labels.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from accuracy import SAMPLERS
from folders import read_folder

import jslide
from jslide.cli.jax_setup import prepare_jax
from jslide.components.network.architecture import Architecture
from jslide.config.files import parse_assignments
from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.model.evaluation import evaluate
from jslide.training.run import Run

_BATCHES = 8


def mass_found(model: jslide.Model, data: Dataset, test: Dataset) -> dict[str, float]:
    """In percent, beside the share of the labels that were drawn, which is what probability would find."""
    sampler = Architecture.of(Config.from_stored(model.settings), data).head["sampler"]
    size, table = model.settings["batch_size"], jnp.asarray(model.label_vectors())
    rows = np.random.default_rng(0).permutation(test.labels.shape[0])[: _BATCHES * size]
    hidden = jnp.asarray(model.encode(test.features[rows]))
    tables = jax.jit(sampler.build)(jax.random.key(0), table, hidden)
    no_labels, sample = jslide.SparseRows.from_padded(jnp.full((size, 1), -1)), jax.jit(sampler.sample)
    masses, shares = [], []
    for start in range(0, len(rows) - size + 1, size):
        batch = hidden[start : start + size]
        ids = np.asarray(sample(tables, jax.random.key(start), batch, no_labels, jnp.ones(size, bool)).ids)
        powers = np.exp(batch @ table.T)
        powers[test.labels[rows[start : start + size], : len(table)].nonzero()] = 0
        masses.append(np.mean(powers[:, ids[ids != jslide.PAD]].sum(axis=1) / powers.sum(axis=1)))
        shares.append(np.sum(ids != jslide.PAD) / len(table))
    return {"mass_found": float(100 * np.mean(masses)), "labels_drawn": float(100 * np.mean(shares))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--percents", nargs="+", type=float, default=[1, 2.5, 5, 10])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    prepare_jax()
    data, schema, test = read_folder(arguments.folder)
    common = {
        "batch_size": 128,
        "hidden": [512],
        "epochs": 10,
        "ranker": False,
    } | parse_assignments(arguments.set)
    for percent in arguments.percents:
        for sampler in ("lsh", "uniform"):
            for seed in range(arguments.seeds):
                own = {"active_labels": round(percent * schema.labels / 100), "seed": seed}
                model, _ = Run(Config.from_settings(common | SAMPLERS[sampler] | own), data, schema).train()
                scores = evaluate(model, test)
                figures = {key: scores[key] for key in ("p@1", "p@5")} | mass_found(model, data, test)
                line = {"data": arguments.folder.name, "sampler": sampler, "percent": percent, "seed": seed}
                print(json.dumps(line | {key: round(x, 2) for key, x in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
