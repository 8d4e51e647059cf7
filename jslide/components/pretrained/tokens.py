"""Texts as the token ids of a pretrained encoder."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csr_matrix

from jslide.components.pretrained.files import Pretrained
from jslide.components.pretrained.hub import load_tokenizer
from jslide.errors import ConfigError
from jslide.io.matrices import RowStack, make_csr, offsets_of
from jslide.io.parallel import map_blocks
from jslide.io.values import well_formed

_BLOCK_TOKENS = 1 << 17  # kept from the texts of one call to the library, which shares them among its threads
_BLOCKS_AT_ONCE = 3  # so that the library's threads need not wait for Python
# The characters that are read for each token kept: at first, and then of a text that gave few tokens.
_USUAL_CHARACTERS, _MOST_CHARACTERS = 16, 128


@dataclass(frozen=True)
class Tokenizer:
    """Turns texts into rows of token ids.

    Args:
        json_text: The text of a tokenizer.json. Its padding and truncation are ignored.
        max_tokens: The most of a row, with the prefix and the special tokens. A longer text loses its end.
        prefix: Goes before each text that is not blank.
        lower_case: Whether to lower the case first, whatever the tokenizer does.
    """

    json_text: str = field(repr=False)
    max_tokens: int
    prefix: str = ""
    lower_case: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens <= (taken := len(self._ids([self.prefix.rstrip()])[0])):
            raise ConfigError(
                f"a cut-off of {self.max_tokens} tokens leaves no room for text, as the encoder's special "
                f"tokens and prefix take {taken}. Raise it."
            )

    def encode(self, texts: Sequence[str]) -> tuple[csr_matrix, int]:
        """Gives a row for each text, and the number of texts that were cut.

        The matrix is a ragged array: a row's `indices` are its ids in order, with repeats, and a blank text
        has none. Whatever sorts a row or sums its duplicates spoils it.
        """
        width, closing = load_tokenizer(self.json_text).get_vocab_size(), self._closing_ids
        most, size = _MOST_CHARACTERS * self.max_tokens, -(-_BLOCK_TOKENS // self.max_tokens)

        def encode_block(start: int) -> tuple[csr_matrix, int]:
            block = ["" if text.isspace() else text[: most + 1] for text in texts[start : start + size]]
            rows, cut = self._leading_ids(block), 0
            for text, row in zip(block, rows, strict=True):
                cut += len(row) > self.max_tokens or len(text) > most
                if len(row) > self.max_tokens:
                    row[self.max_tokens - len(closing) :] = closing
            ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
            return make_csr(None, ids, offsets_of(np.array([len(row) for row in rows])), width), cut

        stack, blocks = RowStack(), map_blocks(encode_block, range(0, len(texts), size), _BLOCKS_AT_ONCE)
        for tokens, _ in blocks:
            stack.append(tokens)
        return stack.finish(width), sum(cut for _, cut in blocks)

    def _leading_ids(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, or of enough of its start."""
        rows: list[list[int]] = [[] for _ in texts]
        pending = [position for position, text in enumerate(texts) if text]
        for size in (_USUAL_CHARACTERS * self.max_tokens, _MOST_CHARACTERS * self.max_tokens):
            found = self._ids([self.prefix + texts[position][:size] for position in pending])
            for position, ids in zip(pending, found, strict=True):
                rows[position] = ids
            # With tokens to spare, a word that was cut in two is not among those that are kept.
            pending = [p for p in pending if len(texts[p]) > size and len(rows[p]) < 2 * self.max_tokens]
        return rows

    @functools.cached_property
    def _closing_ids(self) -> list[int]:
        """The special tokens that follow a text."""
        special, around_text = self._ids(["", "a"])
        opening = next(
            (position for position, id_ in enumerate(special) if id_ != around_text[position]), len(special)
        )
        return special[opening:]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        tokenizer = load_tokenizer(self.json_text)
        encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)  # release 1.0 has only one
        texts = [well_formed(text.lower() if self.lower_case else text) for text in texts]
        return [found.ids for found in encode(texts)]


def tokenizer_of(pretrained: Pretrained, side: str = "query") -> Tokenizer:
    """`side` is "query" for rows, or "label"."""
    config = pretrained.config
    return Tokenizer(
        pretrained.tokenizer, config["max_tokens"], config[f"{side}_prefix"], config["lower_case"]
    )
