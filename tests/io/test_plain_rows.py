import csv
import random

import pytest

from jslide.data.sources import read_training
from jslide.errors import DataError
from jslide.io import streams, tables
from jslide.io.headers import split_lines
from jslide.io.options import ReadOptions
from jslide.io.plain_rows import plain_columns

CELLS = ["", "tea", "NA", "1.10", "é ", '"a,b;c|d"', '"say ""hi"""', '""', '5" nail', "\\", "#x", '" "']
ODD_CELLS = [" tea", ' "a,b"', '"a\nb"', '"a"b', '"open', "a\rb", "\ufeffa", "a,b;c|d\te"]


@pytest.mark.parametrize("delimiter", ",;|\t")
def test_arrow_gives_the_cells_that_csv_does_or_none(delimiter):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        rows = [rng.choices(CELLS, k=3) for _ in range(4)]
        if is_odd := rng.random() < 0.5:
            rng.choice(rows)[rng.randrange(3)] = rng.choice(ODD_CELLS)
        text = "".join(delimiter.join(row) + rng.choice(["\n", "\r\n"]) for row in rows)
        if found := plain_columns(text.encode(), delimiter, 3, [0, 2]):
            wanted = csv.reader(split_lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)
            first, _, last = map(list, zip(*wanted, strict=True))
            assert found == {0: first, 2: last}
        else:
            refused += 1
            assert is_odd
    assert refused > 50


@pytest.fixture
def plain_blocks(monkeypatch):
    """Makes the blocks a few lines long, and lists those that Arrow split."""
    blocks = []
    monkeypatch.setattr(streams, "BLOCK_BYTES", 40)
    monkeypatch.setattr(tables, "plain_columns", lambda *a: blocks.append(plain_columns(*a)) or blocks[-1])
    return blocks


@pytest.mark.parametrize("odd", [",\n", "\n", "Text,Labels\n", '" ", \n'])
def test_a_blank_row_or_a_header_among_plain_rows_is_skipped(odd, write, plain_blocks):
    rows = "".join(f"word{n},tag{n}\n" for n in range(20))
    data, schema = read_training(write(f"text,labels\n{rows}{odd}{rows}", "a.csv"), ReadOptions())
    assert [schema.label_names[i] for i in data.labels.indices] == [f"tag{n}" for n in range(20)] * 2
    assert data.labels.shape[0] == 40
    assert sum(map(bool, plain_blocks)) > 5


def test_lines_in_a_quoted_cell_are_no_rows_however_plain_they_look(write, plain_blocks):
    inner = "word,wrong\n" * 20
    data, schema = read_training(write(f'text,labels\n"{inner}",tag\n', "a.csv"), ReadOptions())
    assert (data.labels.shape[0], list(schema.label_names)) == (1, ["tag"])
    assert any(plain_blocks)


@pytest.mark.parametrize("fault", ["a,b,c\n", "a,\"['b', 'c\"\n"])
def test_lines_are_counted_through_plain_rows_and_others(fault, write, plain_blocks):
    rows = "word,tag\n" * 20
    with pytest.raises(DataError, match="line 44"):
        read_training(
            write(f'text,labels\n{rows}"two\nlines",tag\n{rows}{fault}{rows}', "a.csv"), ReadOptions()
        )
    assert any(plain_blocks)
