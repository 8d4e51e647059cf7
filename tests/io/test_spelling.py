"""One table gives the same data in every format, and numbers are read as they were meant."""

import datetime
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from jslide.data import memory
from jslide.data.sources import read_labelled, read_training
from jslide.errors import DataError
from jslide.io.formats import detect_format
from jslide.io.options import ReadOptions
from jslide.io.readers import read_records
from jslide.io.spelling import canonical
from jslide.io.streams import TextFile

ROWS = 4
MOMENTS = st.datetimes(datetime.datetime(1950, 1, 1), datetime.datetime(2100, 1, 1))
SECONDS = MOMENTS.map(lambda moment: moment.replace(microsecond=0))
DECIMALS = st.integers(-99_999, 99_999).map(lambda n: n / 100)


def column(values, dtype, may_miss=True):
    cells = st.lists(values | st.none() if may_miss else values, min_size=ROWS - 1, max_size=ROWS - 1)
    return st.builds(lambda first, rest: pd.Series([first, *rest], dtype=dtype), values, cells)


NUMBERS = column(DECIMALS, "float32") | column(DECIMALS, "float64") | column(st.integers(-9, 9999), "float64")
COLUMNS = st.one_of(
    NUMBERS,
    column(st.integers(0, 10**9), "Int64"),
    column(st.booleans(), "bool", may_miss=False),
    column(SECONDS.map(datetime.datetime.date), "object"),
    column(SECONDS | SECONDS.map(datetime.datetime.date), "datetime64[ns]"),
    column(st.text("abcé07", min_size=1, max_size=4), "category"),
)
SAVERS = {
    "pandas.csv": lambda frame, path: frame.to_csv(path, index=False),
    "arrow.csv": lambda frame, path: pyarrow.csv.write_csv(pa.table(frame), path),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "feather": lambda frame, path: frame.to_feather(path),
    "jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, date_format="iso", double_precision=15
    ),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
OPTIONS = ReadOptions(category_columns=("kind",), numeric_columns=("size",), cache=False)


def named(matrix, names):
    return [
        {names[i]: round(float(x), 4) for i, x in zip(row.indices, row.data, strict=True)} for row in matrix
    ]


@settings(max_examples=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(title=COLUMNS, kind=COLUMNS, size=NUMBERS, label=COLUMNS)
def test_one_table_gives_the_same_data_in_every_format(title, kind, size, label):
    frame = pd.DataFrame({"text": "tea", "title": title, "kind": kind, "size": size, "label": label})
    rows, schema = memory.fit_features(frame, OPTIONS)
    features, labels = named(rows.features, schema.featurizer.vocabulary), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, save in SAVERS.items():
            save(frame, path := Path(folder, f"rows.{name}"))
            data, schema = read_training(path, OPTIONS)
            assert named(data.features, schema.featurizer.vocabulary) == features, name
            labels[name] = named(data.labels, schema.label_names)
    assert labels == dict.fromkeys(SAVERS, labels["parquet"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *(
            (text, text)
            for text in ("007", "1.10", "1E5", "10:30:00", "2024-13-45 00:00:00", "0.12345678901234")
        ),
        ("250.10000610351562", "250.1"),
        ("250.1000061035", "250.1"),
        ("3.0", "3"),
        ("1e-07", "1e-07"),
        ("TRUE", "true"),
        ("2024-01-05T00:00:00.000", "2024-01-05"),
        ("2024-01-05 10:00:00.500000000+0100", "2024-01-05 09:00:00.5"),
    ],
)
def test_spellings(written, meant):
    assert canonical(written) == canonical(meant) == meant


def test_versions_stay_apart_and_other_spellings_match_a_model_s(write):
    _, schema = read_training(write("text,label\nx,1.0\ny,1.1\nz,1.10\n", "a.csv"), ReadOptions())
    assert schema.label_names == ["1.0", "1.1", "1.10"]
    pd.DataFrame({"text": ["x", "y"], "label": np.float32([1.1, 1])}).to_parquet(path := write("", "b"))
    assert read_labelled(path, schema).labels.indices.tolist() == [1, 0]


def test_a_stored_vocabulary_that_spells_a_date_otherwise_still_finds_it():
    options = ReadOptions(category_columns=("day",))
    _, schema = memory.fit_features({"text": ["x"], "day": ["2024-01-05"]}, options)
    schema.featurizer.vocabulary[1] = "day=2024-01-05 00:00:00.000000000"
    del vars(schema.featurizer)["terms"]
    assert memory.to_features({"text": ["y"], "day": [datetime.date(2024, 1, 5)]}, schema).features[0, 1] > 0


@pytest.fixture
def numbers_in(write):
    def numbers_in(cells, delimiter="\t", **given):
        options = ReadOptions(numeric_columns=("n",), **given)
        rows = [("text", "label", "n"), *(("x", "a", cell) for cell in cells)]
        with TextFile(write("".join(delimiter.join(row) + "\n" for row in rows), "rows.csv")) as file:
            blocks = read_records([file], detect_format(file, options, True), options, True)
            return [number for block in blocks for number in block.fields["n"].to_pylist()]

    return numbers_in


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.200", "4,5", "1,200", "1.200,50", "1 200,5"], [1200, 4.5, 1.2, 1200.5, 1200.5]),
        (["1,200", "4.5", "1.200", "1,200,300"], [1200, 4.5, 1.2, 1_200_300]),
        (["1.200", "7"], [1.2, 7]),
        (["4,5", "4.5", "1e3", "NA"], [4.5, 4.5, 1000, None]),
    ],
)
def test_a_column_s_other_numbers_show_its_decimal_mark(cells, numbers, numbers_in, any_block_size):
    assert numbers_in(cells) == numbers


@pytest.mark.parametrize(
    ("cells", "delimiter"), [(["1,200"], "\t"), (["1.200"], ";"), (["4,5", "4.5", "1.200"], "\t")]
)
def test_an_ambiguous_number_needs_the_decimal_key(cells, delimiter, numbers_in):
    with pytest.raises(DataError, match=r"line \d: .*decimals or thousands"):
        numbers_in(cells, delimiter)
    assert numbers_in(cells, delimiter, decimal=",")[-1] == (1.2 if "," in cells[-1] else 1200)


def test_a_guess_that_a_late_row_disproves_is_refused(numbers_in, monkeypatch):
    monkeypatch.setattr("jslide.io.streams.BLOCK_BYTES", 5)
    monkeypatch.setattr("jslide.io.cells.SAMPLE_CELLS", 1)
    with pytest.raises(DataError, match=r"'4,5' shows that the earlier '1\.200'"):
        numbers_in(["1.200", "7", "4,5"])


def test_a_model_remembers_decimal_commas(write):
    path = write("text;label;n\nx;a;1,2\nx;b;1.200\n", "rows.csv")
    data, schema = read_training(path, ReadOptions(numeric_columns=("n",)))
    for cell, row in (("1.200", 1), (1.2, 0)):
        found = memory.to_features({"text": ["x"], "n": [cell]}, schema).features
        np.testing.assert_allclose(found.toarray(), data.features[row].toarray())
