"""Reads the file that says what each label means. Its layout is told from the file alone."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jslide.errors import DataError
from jslide.io.columns import is_known_name
from jslide.io.formats import detect_format
from jslide.io.headers import find_header
from jslide.io.options import Reading
from jslide.io.readers import read_records
from jslide.io.skos import is_rdf, read_skos
from jslide.io.spelling import canonical
from jslide.io.streams import HEAD_BYTES, TextFile
from jslide.io.vocabulary import Vocabulary
from jslide.io.vocabulary_tables import from_table


@dataclass(frozen=True)
class LabelTexts:
    names: list[str] | None  # distinct. None if the texts are in the order of the labels' ids
    texts: list[str]
    source: str  # for messages
    has_header: bool = True
    vocabulary: Vocabulary = field(default_factory=Vocabulary)

    @classmethod
    def of(cls, texts: Mapping[str, str], source: str) -> LabelTexts:
        """Each text is its label's title too."""
        titles = {name: text.strip() for name, text in texts.items() if text.strip()}
        return cls(list(texts), list(texts.values()), source, vocabulary=Vocabulary(titles))

    def numbered(self, least: int = 0) -> LabelTexts:
        """Named by their ids. Blank lines at the end are no labels, once there are `least`."""
        count = max(least, *(n for n, text in enumerate(self.texts, 1) if text.strip()), 0)
        return self.of({str(n): text for n, text in enumerate(self.texts[:count])}, self.source)

    def spelled_as(self, known: Collection[str]) -> LabelTexts:
        """With each name as `known` spells it, if it is there. Brackets round a URI only mark it."""
        keeps_brackets = any(name.startswith("<") for name in known)

        def bare(name: str) -> str:
            return name[1:-1] if name[:1] + name[-1:] == "<>" and not keeps_brackets else name

        own = dict.fromkeys(map(bare, self.names or []))
        usual = {canonical(name): name for name in (*own, *known)}

        def spell(name: str) -> str:
            match = name if (name := bare(name)) in known else usual.get(canonical(name), name)
            return name if match in own and name in own else match

        names = list(map(spell, self.names or []))
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise DataError(f"the label {repeated[0]!r} is spelled in two ways. Keep one.", self.source)
        if known and not self.has_header and names[0] not in known and re.fullmatch(r"[^\d:/>]+", names[0]):
            cause = f"{names[0]!r} may be a new label, or the name of a column. Add the header label, text."
            raise DataError(cause, self.source, 1)
        return replace(self, names=names, vocabulary=self.vocabulary.respelled(spell))

    def in_use(self) -> dict[str, str]:
        """The text of each label that is not retired."""
        pairs = zip(self.names or [], self.texts, strict=True)
        return {name: text for name, text in pairs if name not in self.vocabulary.retired}


def read_label_texts(
    path: str, encoding: str, languages: Sequence[str] = (), path_separator: str | None = None
) -> LabelTexts:
    with TextFile(path, encoding) as file:
        return label_texts_in(file, languages, path_separator)


def label_texts_in(file: TextFile, languages: Sequence[str], path_separator: str | None) -> LabelTexts:
    """SKOS, a table with a label column and text columns, or plain lines."""
    if is_rdf(file):
        found, vocabulary = read_skos(file, languages)
        return LabelTexts(list(found), list(found.values()), file.name, vocabulary=vocabulary)
    reading = Reading(encoding=file.encoding, label_separator="", multi_hot=False, describes_labels=True)
    format = detect_format(file, reading, labelled=False, for_text_model=True)
    if format in ("csv", "text"):
        format, reading = _layout(file.head()[:HEAD_BYTES], format, reading)
    blocks = list(read_records([file], format, reading, labelled=format != "text"))
    if not (rows := [row for block in blocks if block.labels for row in block.labels.to_pylist()]):
        texts = [text for block in blocks for text in block.texts]
        if blocks and (columns := list(blocks[-1].columns.vocabulary)):
            raise DataError(f"it has {columns}, but no column of labels. Call that one label.", file.name)
        if path_separator and any(path_separator in text for text in texts):
            paths = (unicodedata.normalize("NFC", text.strip()) for text in texts)
            return LabelTexts.of({path: path for path in paths if path}, file.name)
        return LabelTexts(None, texts, file.name)
    if odd := [(number, len(row)) for number, row in enumerate(rows, 1) if len(row) != 1]:
        raise DataError("row {} (from 1) has {} labels. Give each row one.".format(*odd[0]), file.name)
    names = [unicodedata.normalize("NFC", name) for (name,) in rows]
    found, vocabulary = from_table(names, blocks, languages, file.name)
    return LabelTexts(list(found), list(found.values()), file.name, reading.header, vocabulary)


def _layout(head: bytes, format: str, reading: Reading) -> tuple[str, Reading]:
    """With no header, a table has the label in its first column and the text in its second."""
    try:
        header = find_header(head, reading, labelled=True)
        known = sum(map(is_known_name, header.names)) + len(header.columns.vocabulary)
    except DataError:
        known = 0
    lines = [line for line in head.split(b"\n")[:-1] if line.strip()]
    starts_with_uri = bool(lines) and b"://" in re.split(rb"[,;\t]", lines[0])[0]
    # One known word may be a label's text, as "title" is in a vocabulary of library terms.
    if known > 1 or (known and format == "csv" and not starts_with_uri and header.line == 1):
        return "csv", reading
    if (
        lines
        and is_known_name(re.split("[,;\t]", lines[0].decode(errors="replace"))[0].strip('"'))
        and format == "csv"
    ):
        return "csv", reading  # whose header is bad, as the reader will say
    if format == "csv" or (lines and all(b"\t" in line for line in lines)):
        return "csv", replace(reading, header=False, label_column="1", text_columns=("2",))
    return "text", reading


def beside(training_path: str) -> str | None:
    """The XMC repository keeps its labels' text in lbl.json.gz, next to trn.json.gz."""
    folder, name = os.path.split(training_path)
    path = os.path.join(folder, re.sub(r"^trn(?=\.json)", "lbl", name))
    return path if name.startswith("trn.json") and os.path.isfile(path) else None
