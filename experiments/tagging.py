"""Accuracy, calibration and seconds of whole train commands on text, with default settings.

    python experiments/tagging.py data [CASE ...] [--seeds 0 1 2] [--set KEY=VALUE ...]

`data` has the folders that make_tib_sid.py, make_debian.py and `python -m jslide.data.wordnet` write. Each
run prints one JSON line. The case debtags-doubled reads doubled.jsonl, which is train.jsonl twice over.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from typos import with_typos

from jslide.storage.folder import model_bytes

TIB = "--train {0}/tib-sid/train.jsonl --test {0}/tib-sid/test.jsonl"
DEBIAN = "--train {0}/debian-text/train.jsonl --test {0}/debian-text/test.jsonl"
DEBTAGS = "--train {0}/debtags/train.jsonl --test {0}/debtags/test.jsonl"
CASES = {
    "tib-sid": TIB + " --label-text {0}/tib-sid/labels.jsonl",
    "tib-sid-no-label-text": TIB,
    "debian-text": DEBIAN + " --label-text {0}/debian-text/labels.jsonl --set id_column=id",
    "debtags": DEBTAGS + " --label-text {0}/debtags/labels.jsonl",
    "debtags-doubled": DEBTAGS.replace("train.jsonl", "doubled.jsonl")
    + " --label-text {0}/debtags/labels.jsonl",
    "debtags-names": DEBTAGS,
    "debtags-columns": DEBTAGS + " --set category_columns=section,arch numeric_columns=size",
    "wordnet-text": "--train {0}/wordnet/train.ft.txt --test {0}/wordnet/test.ft.txt --set label_text=none",
}
METRICS = ("p@1", "p@5", "ndcg@5", "recall@5", "ece@5", "micro_f1", "macro_f1")


def command(name: str, *arguments: Any) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-m", f"jslide.{name}", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def decisions(model: str, test: Path) -> dict[str, float]:
    """What a precision of 90% gives, and P@1 with a typo in each long word."""
    rng, rows = np.random.default_rng(0), list(map(json.loads, test.read_text("utf-8").splitlines()))
    misspelt = (row | {key: with_typos(row[key], rng) for key in ("name", "description")} for row in rows)
    (path := Path(model, "misspelt.jsonl")).write_text("\n".join(map(json.dumps, misspelt)))
    chosen = command("evaluate", model, test, "--precision", 0.9)
    return {
        "precision": chosen["precision"],
        "recall": chosen["recall"],
        "typos_p@1": command("evaluate", model, path)["p@1"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a folder for the models")
    parser.add_argument("--no-ranker", action="store_true", help="also score each model without its ranker")
    given = parser.parse_args()
    for case, seed in ((case, seed) for case in given.cases or CASES for seed in given.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            out = str(given.keep / f"{case}-{seed}") if given.keep else scratch
            began, words = time.perf_counter(), [word.format(given.data) for word in CASES[case].split()]
            result = command("train", *words, "--out", out, "--set", f"seed={seed}", *given.set)
            line = {"case": case, "seed": seed, "settings": given.set} | {key: result[key] for key in METRICS}
            line["unseen_recall@5"] = result["by_training_rows"].get("0", {}).get("recall@5")
            line |= {
                "seconds": round(time.perf_counter() - began, 1),
                **{key: value for key, value in result.items() if key.endswith("_seconds")},
            }
            line["megabytes"] = round(model_bytes(out) / 1e6, 1)
            test = Path(words[words.index("--test") + 1])
            if case.startswith("debtags"):
                line |= decisions(out, test)
            if given.no_ranker:
                line["p@1_without_ranker"] = command("evaluate", out, test, "--set", "ranker=false")["p@1"]
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
