"""Mined negatives against uniform and LSH draws in the sparse network, at equal time.

    python experiments/short_texts.py data/short --rows 30000000 --labels 10000000
    python experiments/hard_negatives.py data/short/train --epochs 5 --set 'hidden=[128]'
    python experiments/hard_negatives.py data/wordnet/train.txt --seeds 3 \\
        --set batch_size=128 hard_negatives=1

Every method has as many negatives a step, `--share` of the labels. `mined` trains for `--epochs`, and the
others for enough more to take at least as long. Seconds count training, rebuilds and mining, but not
compiling. Scores are of held-out training rows, by the network alone. Each run prints one JSON line.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import math
import time
from concurrent import futures

import jax
import numpy as np

from jslide.cli.jax_setup import prepare_jax
from jslide.components.network.fit import new_network
from jslide.config.files import parse_assignments
from jslide.config.keys import Config
from jslide.data.batches import batch_capacity
from jslide.data.dataset import Dataset
from jslide.data.sources import read_training
from jslide.io.matrices import row_sizes
from jslide.loop import validation
from jslide.loop.loop import Loop, Resumable
from jslide.loop.report import Report
from jslide.training.defaults import resolve
from jslide.training.inputs import prepared
from jslide.training.run import start_engine

METHODS = {"mined": {}, "uniform": {"hard_negatives": 0, "tables": 0}, "lsh": {"hard_negatives": 0}}
_HELD_ROWS = 20_000
_MARGIN = 1.1  # since a step with no mined negatives is a little quicker


class Contender:
    def __init__(self, given: Config, data: Dataset) -> None:
        self.config, self.data = resolve(given, data), data
        self.architecture, self.engine = start_engine(self.config, data)
        futures.wait(self.engine.launches.values())
        self.mining_seconds()  # which compiles it

    def mining_seconds(self) -> float:
        if not self.architecture.hard_negatives:
            return 0
        network = jax.block_until_ready(self.architecture.build(0))
        began = time.perf_counter()
        network.near_labels.mine(network.label_index(), jax.random.key(0))
        jax.block_until_ready(network)
        return time.perf_counter() - began

    def run(self, rows: np.ndarray, held: np.ndarray, epochs: int, seed: int) -> dict[str, float]:
        config, engine = dataclasses.replace(self.config, seed=seed), self.engine
        engine.schedule = engine.schedule._replace(epochs=epochs)
        start = functools.partial(new_network, self.architecture, config, self.data, base=None)
        loop = Loop(engine, start, Report(config), Resumable(), time.perf_counter(), passes=[rows])
        scores = validation.score(loop.run(), engine.data.take(held))
        seconds = {"seconds": loop.progress.seconds["train"], "mining": (epochs - 1) * self.mining_seconds()}
        return {"epochs": epochs} | {key: round(value, 2) for key, value in seconds.items()} | scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a file, or a folder of shards")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--share", type=float, default=0.003, help="of the labels: a step's negatives")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    prepare_jax()
    given = Config.from_settings({"epochs": arguments.epochs} | parse_assignments(arguments.set))
    given, data, _ = prepared(given, *read_training(arguments.train, given), "none", None)
    (count, labels), batch_size = data.labels.shape, resolve(given, data).batch_size
    active = batch_capacity(row_sizes(data.labels), batch_size) + round(arguments.share * labels)
    contenders = {
        method: Contender(dataclasses.replace(given, active_labels=active, **settings), data)
        for method, settings in METHODS.items()
    }
    order = np.random.default_rng(0).permutation(count).astype(np.int32)
    held, rows = np.split(order, [min(_HELD_ROWS, count // 10)])
    for seed in range(arguments.seeds):
        epochs = arguments.epochs
        for method, contender in contenders.items():
            result = contender.run(rows, held, epochs, seed)
            if result["mining"]:
                epochs = math.ceil(epochs * _MARGIN / (1 - result["mining"] / result["seconds"]))
            line = {"method": method, "seed": seed, "rows": count, "labels": labels, "active": active}
            print(json.dumps(line | result | {"device": jax.devices()[0].device_kind}), flush=True)


if __name__ == "__main__":
    main()
