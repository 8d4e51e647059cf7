"""Benchmark Omikuji on raw text, with its default settings on one thread.

Usage: python experiments/text_peers.py DATA_DIR [DATA_DIR ...] [--features words words+4grams]

Each DATA_DIR is a folder that make_tib_sid.py or make_debian.py wrote, named tib-sid, debian-text or debtags.
The features are scikit-learn's TF-IDF with sublinear tf: of words, and of words beside character 4-grams.
Omikuji cannot read the labels' text, and takes no seed, so its runs differ a little.

Prints one JSON line per run, in percent over all test rows; labels unseen in training count as misses.
Seconds include making the features. Debtags adds, with thresholds chosen on valid.jsonl:
    recall_at_90, precision_at_90   micro, at the lowest threshold whose precision there is 90% or more
    micro_f1, macro_f1              at the threshold of the best micro F1 there; the macro mean is over
                                    the labels that are true or selected at least once in the test file
    macro_f1_true_labels            the same mean over only the labels that are true in the test file
    macro_f1_all_labels             the same mean over all of labels.jsonl, the other labels scoring 0
    p@1_typos                       P@1 on the test file after `with_typos`

Needs: pip install omikuji scikit-learn. It does not import jslide.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import omikuji
from peers import TOP_K, row_slices, timed
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.pipeline import make_union
from sklearn.preprocessing import MultiLabelBinarizer
from typos import with_typos

Example = dict[str, Any]  # "text", "labels", and "own": the label that it may not get, or None

FIELDS = {  # data set: (its text, its labels, the id that names a row's own label)
    "tib-sid": (("title", "text"), "labels", None),
    "debian-text": (("text",), "labels", "id"),
    "debtags": (("name", "description"), "tags", None),
}
FEATURES = {"words": [{}], "words+4grams": [{}, {"analyzer": "char_wb", "ngram_range": (4, 4)}]}


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    with open(path, encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def read_examples(folder: Path, split: str) -> list[Example]:
    text, labels, own = FIELDS[folder.name]
    return [
        {"text": " ".join(row[field] for field in text), "labels": row[labels], "own": own and row[own]}
        for row in read_jsonl(folder / f"{split}.jsonl")
    ]


class TextOmikuji:
    """Omikuji behind TF-IDF, trained when it is made."""

    def __init__(self, examples: list[Example], features: str) -> None:
        self.tfidf = make_union(*(TfidfVectorizer(sublinear_tf=True, **kind) for kind in FEATURES[features]))
        x = self.tfidf.fit_transform([e["text"] for e in examples]).sorted_indices()
        self.labels = sorted({label for e in examples for label in e["labels"]})
        ids = {label: str(i) for i, label in enumerate(self.labels)}
        with tempfile.NamedTemporaryFile("w") as file:
            print(*x.shape, len(ids), file=file)
            for e, s in zip(examples, row_slices(x), strict=True):
                pairs = map("{}:{:.5f}".format, x.indices[s].tolist(), x.data[s].tolist())
                print(",".join(ids[label] for label in e["labels"]), " ".join(pairs), file=file)
            file.flush()
            self.model = omikuji.Model.train_on_data(file.name, n_threads=1)
        self.model.init_prediction_thread_pool(1)

    def predict(self, examples: list[Example], k: int = TOP_K) -> list[dict[str, float]]:
        """Each example's best k labels, best first, with their scores."""
        x = self.tfidf.transform([e["text"] for e in examples])
        ranked = []
        for e, s in zip(examples, row_slices(x), strict=True):
            row = zip(x.indices[s].tolist(), x.data[s].tolist(), strict=True)
            best = [(self.labels[i], score) for i, score in self.model.predict(row, top_k=k + 1)]
            ranked.append(dict([pair for pair in best if pair[0] != e["own"]][:k]))
        return ranked


def ranking_metrics(examples: list[Example], ranked: list[dict[str, float]]) -> dict[str, float]:
    hits = np.zeros((len(examples), TOP_K))
    for row, e, labels in zip(hits, examples, ranked, strict=True):
        row[: len(labels)] = [label in e["labels"] for label in labels]
    gains = 1 / np.log2(np.arange(TOP_K) + 2)
    ideal = np.array([gains[: len(e["labels"])].sum() for e in examples])
    return {"p@1": hits[:, 0].mean(), "p@5": hits.mean(), "ndcg@5": (hits @ gains / ideal).mean()}


def threshold_metrics(
    model: TextOmikuji, valid: list[Example], test: list[Example], labels: list[str]
) -> dict[str, float]:
    def truth_and_scores(examples: list[Example]) -> tuple[np.ndarray, np.ndarray]:  # both [examples, labels]
        truth = MultiLabelBinarizer(classes=labels).fit_transform(e["labels"] for e in examples)
        scores = [[row.get(label, 0) for label in labels] for row in model.predict(examples, len(labels))]
        return truth.astype(bool), np.array(scores)

    truth, scores = truth_and_scores(valid)
    precision, recall, thresholds = precision_recall_curve(truth.ravel(), scores.ravel())
    at_90 = thresholds[precision[:-1] >= 0.9].min(initial=np.inf)
    at_best_f1 = thresholds[np.argmax(precision * recall / np.maximum(precision + recall, 1e-12))]

    truth, scores = truth_and_scores(test)
    sure, selected = scores >= at_90, scores >= at_best_f1
    f1 = f1_score(truth, selected, average=None, zero_division=0)
    return {
        "recall_at_90": sure[truth].mean(),
        "precision_at_90": truth[sure].mean(),
        "micro_f1": f1_score(truth, selected, average="micro"),
        "macro_f1": f1[(truth | selected).any(axis=0)].mean(),
        "macro_f1_true_labels": f1[truth.any(axis=0)].mean(),
        "macro_f1_all_labels": f1.mean(),
    }


def measure(folder: Path, features: str) -> dict[str, Any]:
    result = {"peer": "omikuji", "data": folder.name, "features": features, "version": version("omikuji")}
    train, test = read_examples(folder, "train"), read_examples(folder, "test")
    model = timed("train", result, lambda examples: TextOmikuji(examples, features), train)
    shares = ranking_metrics(test, timed("predict", result, model.predict, test))
    if folder.name == "debtags":
        labels = [row["label"] for row in read_jsonl(folder / "labels.jsonl")]
        shares |= threshold_metrics(model, read_examples(folder, "valid"), test, labels)
        rng = np.random.default_rng(0)
        misspelt = [e | {"text": with_typos(e["text"], rng)} for e in test]
        shares["p@1_typos"] = ranking_metrics(misspelt, model.predict(misspelt))["p@1"]
    return result | {name: round(100 * float(share), 2) for name, share in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    args = parser.parse_args()
    if any(folder.name not in FIELDS for folder in args.data):
        parser.error(f"each folder must be named one of {', '.join(FIELDS)}")
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # Omikuji logs to standard output, from Rust
        for folder in args.data:
            for features in args.features:
                print(json.dumps(measure(folder, features)), file=results, flush=True)


if __name__ == "__main__":
    main()
