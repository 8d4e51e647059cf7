"""How much sooner sampled training gets within one point of the full softmax's best P@1.

    python experiments/time_to_accuracy.py data/wordnet

The target is from the full softmax with the default epochs. Each sampler then trains for 1, 2, ... epochs,
with the learning rate falling to zero over just those, until its mean over the seeds meets the target. The
time at which a default run first passes it is given too. The vote is off, and compiling is not counted.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

import jax
from accuracy import SAMPLERS
from folders import read_folder

from jslide.command import prepare_jax
from jslide.config import Config
from jslide.settings import parse_assignments
from jslide.training.loop import Job, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    prepare_jax()
    data, schema, test = read_folder(arguments.folder)
    common = {"neighbours": 0, "valid_rows": 0, "test_each_epoch": True} | parse_assignments(arguments.set)

    def curve(sampler: str, **settings: Any) -> list[dict[str, float]]:
        """The mean over the seeds, after each epoch."""
        configs = (common | SAMPLERS[sampler] | settings | {"seed": seed} for seed in range(arguments.seeds))
        runs = [train(Job(Config.from_settings(c), data, schema, test=test))[1].history for c in configs]
        keys = ("epoch", "train_seconds", "test_p@1")
        return [{k: round(mean(e[k] for e in epochs), 3) for k in keys} for epochs in zip(*runs, strict=True)]

    usual = {sampler: curve(sampler) for sampler in ("full", "lsh")}
    target = max(point["test_p@1"] for point in usual["full"]) - 1
    for protocol in ("passing, in a default run", "shortest run"):
        reached = {}
        for sampler, points in usual.items():
            ends = (curve(sampler, epochs=n + 1)[-1] for n in range(len(points)))
            tried = ends if protocol == "shortest run" else points
            reached[sampler] = next((point for point in tried if point["test_p@1"] >= target), None)
        line = {"protocol": protocol, "device": jax.devices()[0].device_kind, "target": round(target, 2)}
        if reached["full"] and reached["lsh"]:
            line["sooner"] = round(reached["full"]["train_seconds"] / reached["lsh"]["train_seconds"], 2)
        print(json.dumps(line | reached), flush=True)


if __name__ == "__main__":
    main()
