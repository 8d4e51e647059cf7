"""Test accuracy with the default settings, for each sampler, beside the tree methods.

    python experiments/accuracy.py run data/{wordnet,debian,bibtex} > accuracy.jsonl
    python experiments/accuracy.py report accuracy.jsonl

A folder holds train.txt and test.txt, compressed or not. `run` prints one JSON line a run. `report` prints
the means over seeds, and draws P@1 against seconds, with the results of peers.py.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from folders import read_folder

from jslide.cli.jax_setup import prepare_jax
from jslide.config.files import parse_assignments
from jslide.config.keys import Config

RESULTS = Path(__file__).parent / "results"
SAMPLERS: dict[str, dict[str, Any]] = {"lsh": {}, "uniform": {"tables": 0}, "full": {"sampler": "full"}}
METRICS = ("p@1", "p@3", "p@5", "ndcg@5", "psp@1", "psp@5", "ece@5")

Run = dict[str, Any]


def run(folder: Path, samplers: list[str], seeds: int, settings: dict[str, Any]) -> None:
    import jax

    from jslide.model.evaluation import evaluate
    from jslide.training.run import Run

    data, schema, test = read_folder(folder)
    for sampler in samplers:
        for seed in range(seeds):
            config = Config.from_settings(
                SAMPLERS[sampler] | settings | {"seed": seed, "test_each_epoch": True}
            )
            model, progress = Run(config, data, schema, test=test).train()
            scores = evaluate(model, test)
            line = {
                "data": folder.name,
                "sampler": sampler,
                "seed": seed,
                "device": jax.devices()[0].device_kind,
            }
            line |= {"settings": settings} if settings else {}
            line |= {key: round(scores[key], 2) for key in METRICS}
            line |= {
                f"network_{key}": round(progress.history[-1][f"test_{key}"], 2) for key in ("p@1", "p@5")
            }
            line["curve"] = [
                [epoch["train_seconds"], round(epoch["test_p@1"], 2)] for epoch in progress.history
            ]
            print(json.dumps(line), flush=True)


def grouped(runs: list[Run]) -> dict[str, dict[str, list[Run]]]:
    groups: dict[str, dict[str, list[Run]]] = {}
    for line in runs:
        groups.setdefault(line["data"], {}).setdefault(line["sampler"], []).append(line)
    return groups


def print_table(name: str, samplers: dict[str, list[Run]]) -> None:
    for sampler, runs in samplers.items():
        figures = [f"{key} {mean(line[key] for line in runs):.2f}" for key in runs[0] if "@" in key]
        spread = stdev(line["p@1"] for line in runs) if len(runs) > 1 else float("nan")
        seconds = mean(line["curve"][-1][0] for line in runs)
        print(f"{name}, {sampler}: {', '.join(figures)}; P@1 deviation {spread:.2f}; {seconds:.2f} s")


def draw(groups: dict[str, dict[str, list[Run]]], peers: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(groups), 3.6), layout="constrained")
    for axes, (name, samplers) in zip(
        figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True
    ):
        for sampler, (first, *_) in samplers.items():
            (line,) = axes.plot(*zip(*first["curve"], strict=True), marker=".", label=f"jslide, {sampler}")
            axes.plot(first["curve"][-1][0], first["p@1"], "*", color=line.get_color(), markersize=11)
        for peer in (peer for peer in peers if peer["data"] == name):
            axes.plot(peer["train_cpu_s"], peer["p@1"], "s", label=f"{peer['peer']}, one core")
        top = axes.get_ylim()[1]
        axes.set(
            title=name, xscale="log", xlabel="seconds of training", ylabel="test P@1, %", ylim=(top - 14, top)
        )
        axes.legend(loc="lower right", fontsize=8)
    figure.suptitle(
        "Lines: the network after each epoch. Stars: the finished model, with its ranker.", fontsize=10
    )
    figure.savefig(path, dpi=90)


def read_lines(path: Path) -> list[Run]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    running, reporting = commands.add_parser("run"), commands.add_parser("report")
    running.add_argument("folders", nargs="+", type=Path)
    running.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    running.add_argument("--seeds", type=int, default=3)
    running.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    reporting.add_argument("results", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "run":
        prepare_jax()
        for folder in arguments.folders:
            run(folder, arguments.samplers, arguments.seeds, parse_assignments(arguments.set))
        return
    groups = grouped(read_lines(arguments.results))
    for name, samplers in groups.items():
        print_table(name, samplers)
    draw(groups, read_lines(RESULTS / "peers.jsonl"), arguments.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
