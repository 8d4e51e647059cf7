"""Sampled training on 1, 2, 3 and 8 devices: P@1, and the state that each device holds.

python experiments/devices.py DATA_DIR [--devices 1 2 3 8] [--seeds 3] [--set key=value ...]

On a CPU the devices are simulated, so this says nothing about speed. Set active_labels below the number of
labels, or nothing is sampled. The network is scored alone, with no neighbours' vote.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
from pathlib import Path

import jax
from folders import read_folder

from jslide.components.network.architecture import Architecture
from jslide.config.files import parse_assignments
from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.loop import memory
from jslide.model.evaluation import evaluate
from jslide.training.defaults import resolve
from jslide.training.run import Run


def state_bytes(config: Config, data: Dataset) -> int:
    """Of the weights, moments and hash tables on the first device."""
    return memory.state_bytes(Architecture.of(resolve(config, data), data).shapes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds train.txt and test.txt, or .xz")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 3, 8])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(arguments.devices))
    fixed = {"ranker": False, "defaults_for": "gpu"}
    base = Config.from_settings(parse_assignments(arguments.set) | fixed)
    data, schema, test = read_folder(arguments.data, base)
    for devices in arguments.devices:
        config, scores = dataclasses.replace(base, devices=devices), []
        for seed in range(arguments.seeds):
            model, _ = Run(dataclasses.replace(config, seed=seed), data, schema).train()
            scores.append(evaluate(model, test)["p@1"])
        line = {
            "data": arguments.data.name,
            "devices": devices,
            "p@1": round(statistics.mean(scores), 2),
            "each_seed": [round(score, 2) for score in scores],
            "state_mb_a_device": round(state_bytes(config, data) / 1e6, 2),
        }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
