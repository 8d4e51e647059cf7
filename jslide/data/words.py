"""Split texts into words and count them.

Saved vocabularies depend on these rules, so a change to them needs a new version of the schema's format.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from jslide.io.matrices import make_csr, offsets_of

# Scripts that are written without spaces, and pictographs: each character is a word.
_STANDS_ALONE = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{So}])"
_INVISIBLE = r"[\x{ad}\x{200c}-\x{200f}\x{2060}\x{fe00}-\x{fe0f}\x{feff}]"
_BETWEEN_WORDS = r"[^\x00-\x7f\p{L}\p{N}\p{M}\p{So}]"
# For each byte: ASCII letters in lower case, other ASCII but digits as a space, and the rest unchanged.
_FOLD_ASCII = np.array(
    [b if b > 127 else ord(chr(b).lower() if chr(b).isalnum() else " ") for b in range(256)], np.uint8
)


def count_terms(texts: Sequence[str], ngrams: int) -> tuple[csr_matrix, pa.Array]:
    """Counts [texts, terms] of the words and runs of up to `ngrams` words, and the term of each column."""
    words, rows = _split(texts)
    terms, term_rows = [words], [rows]
    space = pa.scalar(" ", pa.large_string())
    for length in range(2, min(ngrams, len(words)) + 1):
        runs = len(words) - length + 1
        joined = pc.binary_join_element_wise(*(words.slice(i, runs) for i in range(length)), space)
        within_text = rows[:runs] == rows[length - 1 :]
        terms.append(joined.filter(within_text))
        term_rows.append(rows[:runs][within_text])
    encoded = pa.concat_arrays(terms).dictionary_encode()
    rows = np.concatenate(term_rows)
    ids = encoded.indices.to_numpy()[np.argsort(rows, kind="stable")]
    counts = make_csr(None, ids, offsets_of(np.bincount(rows, minlength=len(texts))), len(encoded.dictionary))
    counts.sum_duplicates()
    return counts, encoded.dictionary


def positions_in(terms: pa.Array, known: Sequence[str]) -> np.ndarray:
    """Where each of `terms` stands in `known`, or -1."""
    found = pc.index_in(terms, value_set=pa.array(known, terms.type))
    return found.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)


def _split(texts: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
    """Every word in order, and the text that each is from."""
    if all(map(str.isascii, texts)):
        array = pa.array(texts, pa.large_string())
    else:
        array = pa.array([text if text.isascii() else _fold(text) for text in texts], pa.large_string())
        for pattern, replacement in ((_INVISIBLE, ""), (_BETWEEN_WORDS, " "), (_STANDS_ALONE, r" \1 ")):
            array = pc.replace_substring_regex(array, pattern, replacement)
    _, offsets, data = array.buffers()
    folded = pa.py_buffer(_FOLD_ASCII[np.frombuffer(data or b"", np.uint8)])
    lists = pc.ascii_split_whitespace(pa.Array.from_buffers(array.type, len(array), [None, offsets, folded]))
    words, rows = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
    filled = pc.binary_length(words).to_numpy() > 0
    return words.filter(filled), rows[filled]


def _fold(text: str) -> bytes:
    # A lone surrogate cannot be encoded; it becomes "?" and so parts words.
    return unicodedata.normalize("NFKC", text).casefold().encode(errors="replace")
