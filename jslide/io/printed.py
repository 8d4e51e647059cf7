"""Lists as programs print them into a cell: JSON, Python, NumPy, PostgreSQL, Spark, R, and <a><b>."""

from __future__ import annotations

import itertools
import re

# What stands for a missing value. Among items without quotes only the first two do, as in {NULL,None,NA}.
_NULLS = frozenset(["null", "NULL"])
MISSING = _NULLS | {"nan", "NaN", "None", "<NA>", "NA", "NA_character_", "\\N"}
_MISSING_BUT_NA = MISSING - {"NA"}  # which is a name in any list but R's

_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_OPENING = re.compile(
    r"(?:(?P<r>c|list)|(?P<scala>WrappedArray|ArraySeq|ArrayBuffer|List)|ARRAY)?([\[{(])\s*"
)
_CONSTRUCTOR = re.compile(r"(?s)(?:array|tensor|list|set|frozenset)\(([\[{].*[\]}])(?:,\s*dtype=[^()]*)?\)")
_EMPTY = re.compile(r"(?:character|integer|numeric|logical)\(0\)|(?:frozen)?set\(\)")
_USUAL = re.compile(r"""\[(['"])[^'"\\]*+\1(?:(?:, ?|\s+)\1[^'"\\]*+\1)*+\]""")  # needs no tokens
_ANGLED = re.compile(r"(?:<[^<>]+>[\s,;|]*)+")
_QUOTED = r"""(?:np\.str_\(|u|(b))?('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")\)?"""
_SCALAR = re.compile(r"[-+]?[\d.]++(?:[eE][-+]?\d+)?|-?inf|True|False|nan|None|<NA>")
_NUMPY_SCALAR = re.compile(r"np\.(?:\w+\((.*)\)|(True|False)_)")
# Each finds (bytes prefix, quoted item, bare item, rest that is no item).
_BY_BLANKS = re.compile(rf"(?s)(?:{_QUOTED}|({_SCALAR.pattern}))(?:\s+|$)|(.+)")
_BY_COMMAS = re.compile(rf"""(?s)(?=.)\s*+(?:{_QUOTED}\s*|(?!['"])([^,]*+))(?:,|$)|(.+)""")
_OPENS_A_LIST = re.compile(r"""[\[{(](?:\s*['"]|[^\]})]*$)""")
_ESCAPE = re.compile(r"(?s)\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))


class BrokenList(ValueError):
    """A cell starts as a list does, but is none."""


def printed_list(cell: str) -> list[str | None] | None:
    """The items, with None for a missing one. None if `cell`, which is stripped, is other text."""
    if found := _USUAL.fullmatch(cell):
        return [*cell.split(found[1])[1::2]]
    if cell[:1] == "<":
        return re.findall("<([^<>]+)>", cell) if _ANGLED.fullmatch(cell) else None
    if cell[-1:] == ")":
        if _EMPTY.fullmatch(cell):
            return []
        cell = found[1] if (found := _CONSTRUCTOR.fullmatch(cell)) else cell
    if not (opening := _OPENING.match(cell)):
        return None
    opener, body = opening[3], cell[opening.end() : -1].rstrip()
    if cell[-1] != _CLOSERS[opener]:
        if body[:1] in ("'", '"') or (opener != "(" and not re.search(r"[\]})]", cell)):
            raise BrokenList("it is never closed")
        return None  # such as "[draft] notes", or the interval "[0, 10)"
    tokens = _tokens(body)
    bare = [word for _, _, word in tokens if word]
    missing = MISSING if opening["r"] else _MISSING_BUT_NA
    words = [word for word in bare if word not in missing and not _SCALAR.fullmatch(word)]
    if "..." in bare:
        raise BrokenList("it was cut short with '...' as it was printed")
    has_quotes = len(bare) < len(tokens)
    if not has_quotes and opener == "(" and not opening["scala"] and body and "," not in body:
        return None  # a remark, such as "(none)"
    if words and not _is_one_list(words, opener, has_quotes):
        return None
    missing = _NULLS if words else missing
    return [
        _unquoted(quoted, bool(is_bytes)) if quoted else None if word in missing else word
        for is_bytes, quoted, word in tokens
    ]


def _tokens(body: str) -> list[tuple[str, str, str]]:
    for grammar in (_BY_BLANKS, _BY_COMMAS):
        found = grammar.findall(body)
        if not (found and found[-1][-1]):
            return [
                (b, quoted, word and _bare(word)) for b, quoted, word, _ in found if quoted or word.strip()
            ]
    raise BrokenList(f"of its quotes, from {found[-1][-1].strip()[:20]!r} on")


def _bare(word: str) -> str:
    found = _NUMPY_SCALAR.fullmatch(word := word.strip())
    return found[1] or found[2] or word if found else word


def _is_one_list(words: list[str], opener: str, has_quotes: bool) -> bool:
    """False for text such as "[a], [b]", whose first bracket closes before its end."""
    steps = (1 if mark == opener else -1 for mark in "".join(words) if mark in (opener, _CLOSERS[opener]))
    closes_early = min(itertools.accumulate(steps), default=0) < 0
    if closes_early and not has_quotes:
        return False
    if closes_early or any(word[0] == opener or _OPENS_A_LIST.match(word) for word in words):
        raise BrokenList("it has another list inside")
    if opener == "(" and any('= "' in word for word in words):
        raise BrokenList("its items have names")
    return True


def _unquoted(quoted: str, is_bytes: bool) -> str:
    if "\\" not in quoted:
        return quoted[1:-1]
    text = _ESCAPE.sub(_unescaped, quoted[1:-1])
    try:
        if is_bytes:
            return text.encode("latin-1").decode()
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as two halves
    except UnicodeError:
        raise BrokenList(f"the escapes in {quoted[:20]!r} make no text") from None


def _unescaped(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if code[1:] else _CONTROLS.get(code, code)
