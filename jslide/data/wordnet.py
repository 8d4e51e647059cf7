"""Turn WordNet 3.0 into an extreme-classification task with 113,595 labels.

    python -m jslide.data.wordnet SOURCE OUT_DIR

SOURCE is the folder of Debian's wordnet-base (/usr/share/wordnet), or Princeton's archive (WordNet-3.0.tar.gz
or WNdb-3.0.tar.gz), packed or not. A row is a synset: its lemmas and gloss. Its labels are the synsets that
Princeton's lexicographers linked it to. A fifth of the rows, by checksum, is the test set. OUT_DIR gets
train.txt and test.txt (TF-IDF), train.ft.txt and test.ft.txt (the same rows as text), and labels.txt.
"""

from __future__ import annotations

import argparse
import lzma
import math
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from jslide.errors import DataError
from jslide.io.atomic import replacing

PARTS = {"data.noun": "n", "data.verb": "v", "data.adj": "a", "data.adv": "r"}
_REMEDY = "Give /usr/share/wordnet (apt install wordnet-base), or Princeton's WordNet-3.0.tar.gz."


class Synset(NamedTuple):
    key: str  # the part of speech and the offset
    name: str
    text: str
    links: list[str]


def prepare_wordnet(source: Path, out: Path) -> dict[str, int]:
    """Write the task to `out`, and return its sizes."""
    files = _read_files(source)
    synsets = [synset for part in PARTS for synset in _parse(files[part], PARTS[part], f"{source} ({part})")]
    names = {synset.key: synset.name for synset in synsets}
    # Checksums give an order and a split that no random generator's version can change.
    rows = sorted((s for s in synsets if s.links), key=lambda s: zlib.crc32(s.key[::-1].encode()))
    splits = {
        "train": [row for row in rows if zlib.crc32(row.key.encode()) % 5],
        "test": [row for row in rows if not zlib.crc32(row.key.encode()) % 5],
    }
    label_ids = {key: i for i, key in enumerate(sorted({key for row in rows for key in row.links}))}
    if missing := label_ids.keys() - names.keys():
        raise DataError(
            f"synset {min(missing)} is linked to but absent; a file is cut short. {_REMEDY}", source
        )
    if not splits["train"]:
        raise DataError(f"it holds no linked synsets. {_REMEDY}", source)
    rows_with = Counter(word for row in splits["train"] for word in _words(row.text))
    terms = {
        word: (i, 1 + math.log(len(splits["train"]) / rows_with[word]))
        for i, word in enumerate(sorted(rows_with))
    }

    out.mkdir(parents=True, exist_ok=True)
    _write(out / "labels.txt", (names[key] for key in label_ids))
    for split, part in splits.items():
        lines = (f"{','.join(str(label_ids[key]) for key in row.links)} {_pairs(row, terms)}" for row in part)
        _write(out / f"{split}.txt", [f"{len(part)} {len(terms)} {len(label_ids)}", *lines])
        lines = (" ".join([*(f"__label__{names[key]}" for key in row.links), row.text]) for row in part)
        _write(out / f"{split}.ft.txt", lines)
    sizes = {f"{split} rows": len(part) for split, part in splits.items()}
    return {**sizes, "features": len(terms), "labels": len(label_ids)}


def _read_files(source: Path) -> dict[str, bytes]:
    files = {}
    try:
        if source.is_dir():
            for folder in (
                source,
                source / "dict",
                *sorted(source.glob("*/dict")),
                source / "usr/share/wordnet",
            ):
                if (folder / "data.noun").is_file():
                    files = {
                        part: (folder / part).read_bytes() for part in PARTS if (folder / part).is_file()
                    }
                    break
        else:
            with tarfile.open(source) as archive:  # members are read, never extracted
                for member in archive:
                    part = PurePosixPath(member.name).name
                    if part in PARTS and member.isfile() and (file := archive.extractfile(member)):
                        files[part] = file.read()
    except FileNotFoundError:
        raise DataError(f"no such file or folder. {_REMEDY}", source) from None
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError):
        raise DataError(f"it is not a tar archive, or is cut short. {_REMEDY}", source) from None
    except OSError as error:
        raise DataError(f"cannot be read ({error}). {_REMEDY}", source) from None
    if absent := [part for part in PARTS if part not in files]:
        raise DataError(f"it lacks {', '.join(absent)}. {_REMEDY}", source)
    return files


def _parse(data: bytes, letter: str, name: str) -> Iterator[Synset]:
    for number, line in enumerate(data.decode(errors="replace").splitlines(), 1):
        if not line or line.startswith(" "):  # the licence
            continue
        head, bar, gloss = line.partition(" | ")
        fields = head.split()
        try:
            end = 4 + 2 * int(fields[3], 16)
            lemmas = [re.sub(r"\(.*\)", "", lemma) for lemma in fields[4:end:2]]
            pointers = fields[end + 1 : end + 1 + 4 * int(fields[end])]
            # "s" marks a satellite adjective, which is filed with the other adjectives.
            targets = zip(pointers[1::4], pointers[2::4], strict=True)
            links = {part.replace("s", "a") + offset for offset, part in targets}
            if not bar or not lemmas:
                raise ValueError
        except (IndexError, ValueError):
            raise DataError(f"this is not a WordNet synset. {_REMEDY}", name, number) from None
        key = letter + fields[0]
        text = " ".join([*lemmas, gloss]).replace("_", " ").strip()
        yield Synset(key, f"{lemmas[0]}.{key}", text, sorted(links - {key}))


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"[a-z0-9]{2,}", text.lower()))


def _pairs(row: Synset, terms: dict[str, tuple[int, float]]) -> str:
    counts = _words(row.text)
    weights = {
        terms[word][0]: (1 + math.log(n)) * terms[word][1] for word, n in counts.items() if word in terms
    }
    length = math.hypot(*weights.values())
    return " ".join(f"{feature}:{weights[feature] / length:.4f}" for feature in sorted(weights))


def _write(path: Path, lines: Iterable[str]) -> None:
    with replacing(path) as partial, open(partial, "w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jslide.data.wordnet",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    given = parser.parse_args(arguments)
    try:
        sizes = prepare_wordnet(given.source, given.out)
    except DataError as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:
        parser.exit(2, f"error: cannot write to {given.out} ({error.strerror}). Choose another folder.\n")
    print(f"Wrote {', '.join(f'{size:,} {noun}' for noun, size in sizes.items())} to {given.out}")


if __name__ == "__main__":
    main()
