"""Tell a file's format from its name and its first lines."""

from __future__ import annotations

import re

from jslide.io import streams
from jslide.io.headers import looks_like_table
from jslide.io.jsonl import DECODER
from jslide.io.options import ReadOptions
from jslide.io.streams import HEAD_BYTES, JSON_ARRAY, TextFile
from jslide.io.xmc import first_content, parse_header

_SUFFIX = re.compile(r"\.(csv|tsv|tab|jsonl|ndjson|json)(\.(gz|xz|bz2|zst))?$", re.IGNORECASE)
_XMC_ROW = re.compile(rb"[-+\d.,\s]*+(?:(?<=\d):[-+.\d]|qid:|#|$)")
_PAIRS = re.compile(rb"(?m)^[\d, \t]*[ \t]\d+:[-+.\deE]+(?:[ \t]+\d+:[-+.\deE]+)+[ \t\r]*$")
_ID_ROW = re.compile(rb"(?:[\d, \t]*[ \t])?\d+:[-+.\deE]+(?:[ \t]+\d+:[-+.\deE]+)*")
_LABEL = re.compile(rb"(?:^|\s|\xef\xbb\xbf)__label__")
_JSON_STRINGS = re.compile(rb'\s*\[(?:\s*"(?:[^"\\\n]|\\.)*+"\s*,?)*+\s*\]?\s*')
_INDENTED_JSON = re.compile(rb'\s*\{\r?\n\s*"[^"\n]*"\s*:')
_JSON_OPENING = re.compile(rb"\s*\[\s*\{?\s*")


def detect_format(file: TextFile, options: ReadOptions, labelled: bool, for_text_model: bool = False) -> str:
    """One of the formats in `options`, but never "auto"."""
    if options.format != "auto":
        return options.format
    if format := file.binary_format():
        return format
    head = file.head()
    while _JSON_OPENING.fullmatch(head) or not (for_text_model or first_content(head)):
        if len(head) > streams.MAX_LINE_BYTES or head == (head := file.head(len(head) + 1)):
            break
    first, suffix = first_content(head), table_suffix(file.path)
    is_json = JSON_ARRAY.match(head) or _INDENTED_JSON.match(head) or _is_json_object(first)
    if is_json or (not labelled and _JSON_STRINGS.fullmatch(head)):
        return "jsonl"
    if _is_fasttext(head, suffix, options, labelled):
        return "fasttext"
    header = parse_header(first)
    is_numbered = header or (_XMC_ROW.match(first) and (not suffix or _PAIRS.match(first)))
    if is_numbered and not for_text_model and (options.header or looks_like_ids(head)):
        return "split" if header and header.labels is None else "xmc"
    if suffix:
        return "jsonl" if "json" in suffix else "csv"
    if labelled and not options.header:
        return "csv"
    if labelled and not for_text_model and first.startswith((b"{", b"[{")):
        return "jsonl"
    if looks_like_table(head, options, labelled):
        return "csv"
    if for_text_model:
        return "text"
    # What is left is faulty. The reader that it most resembles gives the most useful message.
    if looks_like_ids(head) or not re.search(rb"[A-Za-z\x80-\xff]{3}", first) or re.search(rb"\d:\d", first):
        return "xmc"
    return "csv" if re.search(rb"[,;\t|]", first) or options.delimiter else "text"


def table_suffix(path: str) -> str | None:
    """Such as "csv" for a.CSV.gz."""
    return found[1].lower() if (found := _SUFFIX.search(path)) else None


def holds_plain_lines(file: TextFile, options: ReadOptions) -> bool:
    """Whether the labels of `file` can only be in another."""
    if (format := detect_format(file, options, labelled=True, for_text_model=True)) == options.format:
        return format == "text"
    return (
        format == "text" and not looks_like_ids(file.head()) and not parse_header(first_content(file.head()))
    )


def _is_fasttext(head: bytes, suffix: str | None, options: ReadOptions, labelled: bool) -> bool:
    """A line with a __label__ decides, unless it is a table's row, or a comment among numbered rows."""
    sample = head[:HEAD_BYTES]
    if first_content(head).startswith((b"__label__", b'"__label__')):
        return options.header or not suffix
    if not _LABEL.search(re.sub(rb"#.*", b"", sample) if looks_like_ids(head) else sample):
        return False
    return not (suffix and ("json" in suffix or looks_like_table(head, options, labelled)))


def looks_like_ids(head: bytes) -> bool:
    """A line with just one pair could be a time of day, so it counts only if no line near it has words."""
    lines = head[:HEAD_BYTES].split(b"\n")[:5]
    lines = [line if len(line) <= 1000 else line[:1000].rpartition(b" ")[0] for line in lines]
    pairs = [line.count(b":") for line in lines if _ID_ROW.fullmatch(line.strip())]
    return max(pairs, default=0) > 1 or (bool(pairs) and all(map(_XMC_ROW.match, lines)))


def _is_json_object(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and isinstance(DECODER.decode(line.decode(errors="replace")), dict)
    except (ValueError, RecursionError):
        return False
