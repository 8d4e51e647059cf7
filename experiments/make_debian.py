"""Make three data sets from Debian 12's package index.

Usage: python experiments/make_debian.py PACKAGES TRANSLATION VOCABULARY OUT_DIR [--tags-from INDEX]

The inputs, plain or as .xz; the benchmarks were measured on release 12.15:
    PACKAGES      https://deb.debian.org/debian/dists/bookworm/main/binary-amd64/Packages.xz
    TRANSLATION   https://deb.debian.org/debian/dists/bookworm/main/i18n/Translation-en.xz
    VOCABULARY    usr/share/debtags/vocabulary in the package debtags 2.1.5:
                  apt-get download debtags && dpkg -x debtags_*.deb debtags

The folders written in OUT_DIR:
    debian-text   A package's name and description, to the packages that it depends on, recommends or
                  suggests. Labels on over 2% of all packages are dropped, and then rows with no label. A
                  fifth of the rows, by checksum of the name, is the test set. filter.txt lists the test
                  rows that are labels too. The measured copy has the same rows in another random order.
    debian        The same rows, as numbered TF-IDF features in the XMC repository's format.
    debtags       A package's name and one-line description, to its tags. Split 7:1:2 by checksum of the
                  source package, so that near copies stay on one side.

The measured Debtags lacks 682 of 12.15's 30,300 tagged packages: it was made from apt's view of the index,
where a security update, which has no tags, hides the package that it replaces. To come closer to it, give
--tags-from the output of `apt-cache dumpavail` on Debian 12. That view changes with each security update.

Needs scikit-learn.
"""

from __future__ import annotations

import argparse
import lzma
import random
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from make_tib_sid import write_jsonl
from sklearn.feature_extraction.text import TfidfVectorizer

Index = dict[str, dict[str, str]]  # name: its fields
Splits = dict[str, list[dict[str, Any]]]

RELATIONS = ("Pre-Depends", "Depends", "Recommends", "Suggests")
MAX_LABEL_SHARE = 0.02
DEBTAGS_SPLITS = 7 * ["train"] + ["valid"] + 2 * ["test"]
FIELD = re.compile(r"^(\S+?): *(.*(?:\n .*)*)", re.MULTILINE)  # an indented line continues a value
RELATED_NAME = re.compile(r"(?:^|[,|])\s*([^\s:(,|]+)")  # a, b and c in "a (>= 1), b:any | c"
EMAIL = re.compile(r"\S+@\S+\.\S+")


def read_index(path: Path, key: str = "Package") -> Index:
    """A control file's paragraphs by their `key` field; of two with the same, the last."""
    data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    paragraphs = (dict(FIELD.findall(paragraph)) for paragraph in data.decode().split("\n\n"))
    index = {fields[key]: fields for fields in paragraphs if key in fields}
    if not index:
        raise SystemExit(f"{path} has no {key} fields; is it the right file, in the right place?")
    return index


def related_packages(packages: Index, translations: Index) -> Splits:
    related = {
        name: {label for relation in RELATIONS for label in RELATED_NAME.findall(fields.get(relation, ""))}
        for name, fields in packages.items()
    }
    counts = Counter(label for labels in related.values() for label in labels)
    splits: Splits = {"train": [], "test": []}
    for name in packages:
        if labels := sorted(x for x in related[name] if counts[x] <= MAX_LABEL_SHARE * len(packages)):
            text = name + " " + translations[name]["Description-en"].replace("\n .\n", "\n")
            split = "train" if zlib.crc32(name.encode()) % 5 else "test"
            splits[split].append({"id": name, "text": text, "labels": labels})
    for rows in splits.values():
        random.Random(0).shuffle(rows)
    return splits


def write_labels(out: Path, labels: list[str], descriptions: dict[str, str]) -> None:
    """A label's text is its name, and the first line of its description if it has one."""
    texts = {x: f"{x} {descriptions.get(x, '')}".splitlines()[0].strip() for x in labels}
    write_jsonl(out / "labels.jsonl", ({"label": x, "text": text} for x, text in texts.items()))


def write_text(out: Path, splits: Splits, labels: list[str], translations: Index) -> None:
    for split, rows in splits.items():
        cleaned = (row | {"text": " ".join(EMAIL.sub("", row["text"]).split())} for row in rows)
        write_jsonl(out / f"{split}.jsonl", cleaned)
    write_labels(out, labels, {name: fields["Description-en"] for name, fields in translations.items()})
    known = set(labels)
    own = (f"{i} {row['id']}\n" for i, row in enumerate(splits["test"]) if row["id"] in known)
    (out / "filter.txt").write_text("".join(own))


def write_numbered(out: Path, splits: Splits, labels: list[str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    tfidf = TfidfVectorizer(min_df=2, sublinear_tf=True).fit(row["text"] for row in splits["train"])
    ids = {label: str(i) for i, label in enumerate(labels)}
    for split, rows in splits.items():
        features = tfidf.transform(row["text"] for row in rows).sorted_indices()
        with open(out / f"{split}.txt", "w") as file:
            print(*features.shape, len(labels), file=file)
            for row, x in zip(rows, features, strict=True):
                pairs = map("{}:{:.3f}".format, x.indices, x.data)
                print(",".join(ids[label] for label in row["labels"]), *pairs, file=file)


def write_debtags(out: Path, packages: Index, vocabulary: Index) -> None:
    splits: Splits = {split: [] for split in DEBTAGS_SPLITS}
    for name, fields in packages.items():
        if "Tag" in fields:
            source = fields.get("Source", name).split()[0]
            row = {
                "id": name,
                "name": name,
                "description": fields["Description"].partition("\n")[0],
                "section": fields["Section"],
                "size": int(fields.get("Installed-Size", 0)),
                "arch": fields["Architecture"],
                "tags": [tag.strip() for tag in fields["Tag"].split(",")],
            }
            splits[DEBTAGS_SPLITS[zlib.crc32(source.encode()) % len(DEBTAGS_SPLITS)]].append(row)
    for split, rows in splits.items():
        write_jsonl(out / f"{split}.jsonl", rows)
    tags = sorted({tag for rows in splits.values() for row in rows for tag in row["tags"]})
    write_labels(out, tags, {tag: fields["Description"] for tag, fields in vocabulary.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("packages", "translation", "vocabulary", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tags-from", type=Path, help="the index to make Debtags from, in place of PACKAGES")
    args = parser.parse_args()
    packages, translations = read_index(args.packages), read_index(args.translation)
    tagged = read_index(args.tags_from) if args.tags_from else packages
    write_debtags(args.out / "debtags", tagged, read_index(args.vocabulary, "Tag"))
    splits = related_packages(packages, translations)
    labels = sorted({label for rows in splits.values() for row in rows for label in row["labels"]})
    write_text(args.out / "debian-text", splits, labels, translations)
    write_numbered(args.out / "debian", splits, labels)


if __name__ == "__main__":
    main()
