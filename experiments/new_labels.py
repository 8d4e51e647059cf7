"""Keep a tenth of the labels out of training, add them by their text, and see how many are found."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]


def read_jsonl(path: Path) -> list[Row]:
    with open(path, encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_jsonl(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def hold_out_labels(folder: Path, key: str, out: Path) -> None:
    """Writes train.jsonl and labels.jsonl without a random tenth of the labels, and those to added.jsonl."""
    labels = read_jsonl(folder / "labels.jsonl")
    chosen = np.random.default_rng(0).permutation(len(labels))[: len(labels) // 10]
    held = {labels[i]["label"] for i in chosen}
    rows = (row | {key: [n for n in row[key] if n not in held]} for row in read_jsonl(folder / "train.jsonl"))
    out.mkdir(parents=True, exist_ok=True)
    write_jsonl(out / "train.jsonl", [row for row in rows if row[key]])
    write_jsonl(out / "labels.jsonl", [label for label in labels if label["label"] not in held])
    write_jsonl(out / "added.jsonl", [label for label in labels if label["label"] in held])


def found_shares(
    before: Any, after: Any, texts: list[str], truth: list[list[str]], folder: Path, training_texts: list[str]
) -> dict[str, Any]:
    """Recall@5 among all labels: of the added ones, and of the others. The baseline is a TF-IDF cosine."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    added, labels = set(after.label_names) - set(before.label_names), read_jsonl(folder / "labels.jsonl")
    tfidf = TfidfVectorizer(sublinear_tf=True).fit(training_texts + [label["text"] for label in labels])
    rows, meanings = tfidf.transform(texts), tfidf.transform([label["text"] for label in labels]).T.tocsr()
    cosines = ((rows[start : start + 512] @ meanings).toarray() for start in range(0, len(texts), 512))
    nearest = np.concatenate([np.argpartition(-block, 5)[:, :5] for block in cosines])
    rankings = {
        "before": (before.predict(texts)[0], before.label_names),
        "jslide": (after.predict(texts)[0], after.label_names),
        "tfidf": (nearest, [label["label"] for label in labels]),
    }
    pairs = [(row, name) for row, names in enumerate(truth) for name in names]
    is_added = np.array([name in added for _, name in pairs])
    result: dict[str, Any] = {"added_labels": len(added), "added_true": int(is_added.sum())}
    for system, (ids, names) in rankings.items():
        found = [[names[i] for i in row if i >= 0] for row in ids.tolist()]
        hits = np.array([name in found[row] for row, name in pairs])
        by_label: dict[str, list[bool]] = {}
        for (_, name), hit in zip(pairs, hits.tolist(), strict=True):
            by_label.setdefault(name, []).append(hit)
        shares = {
            "added_recall@5": hits[is_added].mean(),
            "added_recall@5_by_label": np.mean(
                [np.mean(own) for name, own in by_label.items() if name in added]
            ),
            "other_recall@5": hits[~is_added].mean(),
            "p@1": np.mean([bool(row) and row[0] in true for row, true in zip(found, truth, strict=True)]),
        }
        result[system] = {name: round(100 * float(share), 2) for name, share in shares.items()}
    return result
