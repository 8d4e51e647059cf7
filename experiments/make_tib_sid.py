"""Make TIB-SID: German and English library records, to the GND subjects that librarians gave them.

Usage:
    git clone https://github.com/sciknoworg/tib-sid
    git -C tib-sid checkout 9e6f2eacf452
    python experiments/make_tib_sid.py tib-sid data/tib-sid

Writes train.jsonl and test.jsonl (title, text, labels) in the official split, whose dev records are not used,
and labels.jsonl (label, text) with the German name of each subject that occurs in training.
Abstracts are cut at 1,000 characters, rows are shuffled, and other fields are dropped.

The data is by D'Souza et al. (LREC 2026, arXiv 2603.10876) and the subject specialists of TIB, Hannover,
under CC BY-SA 4.0.
"""

from __future__ import annotations

import argparse
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

MAX_CHARACTERS = 1000
SPLITS = {"train": "train", "test": "test/gold-standard-testset"}


def as_list(value: Any) -> list[Any]:
    """JSON-LD writes a list of one value as that value."""
    return value if isinstance(value, list) else [value]


def one_line(value: str | list[str]) -> str:
    return " ".join(" ".join(as_list(value)).split())


def cut(text: str) -> str:
    """The whole words that fit in MAX_CHARACTERS."""
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS + 1].rsplit(" ", 1)[0]


def read_records(folder: Path) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The records under a folder, and the names of the subjects and people that they mention."""
    rows, names = [], {}
    for path in sorted(folder.rglob("*.jsonld")):
        for node in json.loads(path.read_bytes())["@graph"]:
            if "title" in node:
                title, text = one_line(node["title"]), cut(one_line(node["abstract"]))
                labels = [subject["@id"] for subject in as_list(node["dcterms:subject"])]
                rows.append({"title": title, "text": text, "labels": labels})
            elif "sameAs" in node:
                names[node["@id"]] = one_line(as_list(node["sameAs"])[0])
    return rows, names


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clone", type=Path, help="a clone of github.com/sciknoworg/tib-sid")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for split, name in SPLITS.items():
        folder = args.clone / "library-records-dataset/data" / name
        rows, names = read_records(folder)
        if not rows:
            parser.error(f"no records in {folder}; give the root of the clone")
        random.Random(0).shuffle(rows)
        write_jsonl(args.out / f"{split}.jsonl", rows)
        if split == "train":
            labels = sorted({label for row in rows for label in row["labels"]})
            write_jsonl(args.out / "labels.jsonl", ({"label": x, "text": names[x]} for x in labels))


if __name__ == "__main__":
    main()
