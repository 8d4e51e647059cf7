"""Accuracy with real vocabularies: synonyms, a hierarchy, long documents, and SKOS with no training row.

    python experiments/vocabularies.py DATA [CASE ...] [--set KEY=VALUE ...]

DATA has the folders ncbi-disease, codiesp and mwpd-products, each with train, dev, test and labels as
.jsonl.xz, and skos/stw-skos.ttl.xz. Rows have text and labels, and MWPD's a path. Each case trains with the
default settings, and then scores the test split by the measure that its publications use.
"""

from __future__ import annotations

import argparse
import itertools
import json
import lzma
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import f1_score
from tagging import command

import jslide
from jslide.scoring.matcher import Matcher

Row = dict[str, Any]


def rows_of(path: Path) -> list[Row]:
    with lzma.open(path, "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))


def ranked(model: jslide.Model, rows: list[Row], k: int) -> list[list[str]]:
    names = list(model.schema.label_ids)
    return [[names[i] for i in own if i >= 0] for own in model.predict([row["text"] for row in rows], k)[0]]


def plain(model: jslide.Model) -> jslide.Model:
    """What it would cost without phrases, passages, a hierarchy and one label a row. Its scores are wrong."""
    components = {kind: each for kind, each in model.components.items() if not isinstance(each, Matcher)}
    old = model.rerankers[0]
    is_kept = [name == "logit" or name.partition(".")[0] in components for name in old.signals]
    kept = np.array([*is_kept, *is_kept, True, True])
    reranker = replace(
        old,
        signals=tuple(itertools.compress(old.signals, is_kept)),
        means=old.means[kept],
        factors=old.factors[kept],
        kernels=(old.kernels[0][:, kept], *old.kernels[1:]),
        direct=old.direct[:, kept],
    )
    schema, settings = replace(model.schema, vocabulary=None), model.settings | {"single_label": False}
    return replace(model, schema=schema, settings=settings, components=components, rerankers=(reranker,))


def latency(model: jslide.Model, rows: list[Row]) -> Row:
    """The median milliseconds for one short text: the start of a row's."""
    models, texts = {"ms": model, "plain_ms": plain(model)}, [row["text"][:60] for row in rows[:250]]
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for text, (name, each) in itertools.product(texts * 2, models.items()):
        began = time.perf_counter()
        each.predict([text])
        seconds[name].append(time.perf_counter() - began)
    return {name: round(1000 * float(np.median(each)), 3) for name, each in seconds.items()}


def ncbi(data: Path, out: Path, settings: list[str]) -> Row:
    """Trained on train and dev, as the published systems are."""
    folder, both = data / "ncbi-disease", out.with_suffix(".jsonl")
    splits = folder / "train.jsonl.xz", folder / "dev.jsonl.xz"
    both.write_bytes(b"".join(lzma.decompress(path.read_bytes()) for path in splits))
    command("train", "--train", both, "--label-text", folder / "labels.jsonl.xz", "--out", out, *settings)
    result = command("evaluate", out, folder / "test.jsonl.xz")
    times = latency(jslide.load(out), rows_of(folder / "test.jsonl.xz"))
    return {"acc@1": result["p@1"], "recall@5": result["recall@5"], **times}


def train_with_dev(folder: Path, out: Path, settings: list[str]) -> jslide.Model:
    files = {"--train": "train", "--valid": "dev", "--label-text": "labels"}
    words = [word for flag, name in files.items() for word in (flag, folder / f"{name}.jsonl.xz")]
    command("train", *words, "--out", out, *settings)
    return jslide.load(out)


def codiesp(data: Path, out: Path, settings: list[str]) -> Row:
    """Mean average precision over each case's best 1,000 codes; and the time for longer and longer texts."""
    model, rows = train_with_dev(data / "codiesp", out, settings), rows_of(data / "codiesp/test.jsonl.xz")
    precisions = []
    for row, labels in zip(rows, ranked(model, rows, 1000), strict=True):
        hits = np.isin(labels, row["labels"])
        precisions.append(hits @ (hits.cumsum() / np.arange(1, len(hits) + 1)) / len(set(row["labels"])))
    text, seconds = " ".join(row["text"] for row in rows), {}
    for size in (5_000, 50_000, 500_000):
        began = time.process_time()
        model.predict([text[:size]])
        seconds[size] = round(time.process_time() - began, 3)
    micro_f1 = command("evaluate", out, data / "codiesp/test.jsonl.xz")["micro_f1"]
    scores = {"map": round(100 * np.mean(precisions), 2), "micro_f1": micro_f1}
    return scores | {"cpu_seconds_by_size": seconds} | latency(model, rows)


def mwpd(data: Path, out: Path, settings: list[str]) -> Row:
    """The mean of the three levels' weighted F1, where a row gets the path of its best leaf."""
    folder = data / "mwpd-products"
    model, rows = train_with_dev(folder, out, settings), rows_of(folder / "test.jsonl.xz")
    above = {row["label"]: row["parents"] for row in rows_of(folder / "labels.jsonl.xz")}
    found, scores = [(labels or [""])[0] for labels in ranked(model, rows, 1)], []
    for level in (2, 1, 0):
        scores.append(f1_score([row["path"][level] for row in rows], found, average="weighted"))
        found = [(above.get(label) or [""])[0] for label in found]
    result = command("evaluate", out, folder / "test.jsonl.xz", "--precision", 0.95)
    by_sums = np.mean([level["weighted_f1"] for level in result["by_level"].values()])
    f1s = {"weighted_f1": round(100 * np.mean(scores), 2), "weighted_f1_by_level": round(by_sums, 2)}
    return (
        f1s
        | {key: result[key] for key in ("p@1", "precision", "answered", "with_parents")}
        | latency(model, rows)
    )


def stw(data: Path, out: Path, settings: list[str]) -> Row:
    """No labelled text comes with it, so this only shows what it suggests."""
    command("train", "--label-text", data / "skos/stw-skos.ttl.xz", "--out", out, *settings)
    model = jslide.load(out)
    texts = [
        "We estimate how a higher minimum wage affects youth unemployment in Spain.",
        "Die Geldpolitik der Europäischen Zentralbank und ihre Wirkung auf die Inflation",
    ]
    titles = model.label_titles or ()
    suggested = {
        text: [titles[i] for i in own] for text, own in zip(texts, model.predict(texts)[0], strict=True)
    }
    return {"labels": model.schema.labels, "retired": len(model.schema.retired), "suggested": suggested}


def main() -> None:
    cases = {case.__name__: case for case in (ncbi, codiesp, mwpd, stw)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a folder for the models")
    given = parser.parse_args()
    for case in given.cases or cases:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(given.keep or scratch, case)
            result = cases[case](given.data, out, ["--set", *given.set] if given.set else [])
            where = jslide.load(out).settings["defaults_for"]
        line = {"case": case, "settings": given.set, "defaults_for": where, **result}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
