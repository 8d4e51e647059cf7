"""Tell a file's format from its name and its first lines, and open the reader for it."""

from __future__ import annotations

import re

from jslide.errors import DataError
from jslide.io.jsonl import JsonLinesReader
from jslide.io.lines import LABEL, FastTextReader, PlainReader
from jslide.io.options import ReadOptions
from jslide.io.records import RecordReader, decode_json
from jslide.io.streams import TextFile
from jslide.io.tables import TableReader, looks_like_table
from jslide.io.xmc import first_content, parse_header

_SUFFIX = re.compile(r"\.(csv|tsv|tab|jsonl|ndjson|json)(\.(gz|xz|bz2))?$", re.IGNORECASE)
_XMC_ROW = re.compile(rb"[-+\d.,\s]*+(?:(?<=\d):[-+.\d]|qid:|#|$)")
_PAIRS = re.compile(rb"(?m)^[\d, \t]*[ \t]\d+:[-+.\deE]+(?:[ \t]+\d+:[-+.\deE]+)+[ \t\r]*$")
_ID_ROW = re.compile(rb"(?:[\d, \t]*[ \t])?\d+:[-+.\deE]+(?:[ \t]+\d+:[-+.\deE]+)*")
_SAMPLE_BYTES = 1 << 16


def detect_format(file: TextFile, options: ReadOptions, labelled: bool, for_text_model: bool = False) -> str:
    """One of "xmc", "split", "fasttext", "jsonl", "csv", "tsv" and "text"."""
    if options.format != "auto":
        return options.format
    head = file.head()
    while not first_content(head) and not for_text_model and (more := file.head(len(head) + 1)) != head:
        head = more
    first = first_content(head)
    if first.startswith(b"__label__"):
        return "fasttext"
    header = parse_header(first)
    suffix = _SUFFIX.search(file.path)
    if not for_text_model and (header or (_XMC_ROW.match(first) and (not suffix or _PAIRS.match(first)))):
        return "split" if header and header.labels is None else "xmc"
    if suffix:
        return "jsonl" if "json" in suffix[1].lower() else "csv"
    if _is_json_object(first) or (labelled and first.startswith((b"{", b"[{"))):
        return "jsonl"
    if LABEL.search(head[:_SAMPLE_BYTES].decode(errors="replace")):
        return "fasttext"
    if looks_like_table(head, options, labelled):
        return "csv"
    if for_text_model:
        return "text"
    # What is left is faulty. The reader that it most resembles gives the most useful message.
    if looks_like_ids(head) or not re.search(rb"[A-Za-z\x80-\xff]{3}", first) or re.search(rb"\d:\d", first):
        return "xmc"
    return "csv" if re.search(rb"[,;\t|]", first) or options.delimiter else "text"


def looks_like_ids(head: bytes) -> bool:
    """A line with just one pair could be a time of day, so it counts only if no line near it has words."""
    lines = head[:_SAMPLE_BYTES].split(b"\n")[:5]
    lines = [line if len(line) <= 1000 else line[:1000].rpartition(b" ")[0] for line in lines]
    pairs = [line.count(b":") for line in lines if _ID_ROW.fullmatch(line.strip())]
    return max(pairs, default=0) > 1 or (bool(pairs) and all(map(_XMC_ROW.match, lines)))


def _is_json_object(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and isinstance(decode_json(line.decode(errors="replace")), dict)
    except (ValueError, RecursionError):
        return False


def open_records(file: TextFile, format: str, options: ReadOptions, labelled: bool) -> RecordReader:
    if format == "jsonl":
        return JsonLinesReader(file, options, labelled)
    if format in ("csv", "tsv"):
        return TableReader(file, options, labelled)
    if format == "fasttext":
        return FastTextReader(file, labelled)
    if labelled:
        raise DataError(
            "this looks like plain text with no labels. Give rows such as '3,17 0:0.5 42:1', fastText's "
            "__label__ lines, JSON Lines, or CSV with a header; or name the format with --set format=NAME.",
            file.name,
        )
    return PlainReader(file)
