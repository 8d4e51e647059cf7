import csv
import gzip
import io
import random

import numpy as np
import pytest
from scipy import sparse

from jslide.data.sources import read_labelled, read_training, stream_rows
from jslide.errors import DataError
from jslide.io import cache, streams
from jslide.io.options import ReadOptions

ROWS = [({"007", "NA"}, {"green", "tea"}), ({"café"}, {"iron", "kettle"})]
CSV = 'id,title,tags\n1,Green tea,"007,NA"\n2,"Iron, kettle",café\n'
JSONL = '{"text": "Green tea", "labels": ["007", "NA"]}\n{"text": "Iron kettle", "labels": "café"}\n'
FASTTEXT = "__label__007 __label__NA Green tea\nIron __label__café kettle\n"
SPELLINGS = {
    "clean.csv": CSV,
    "no_suffix": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "unicode.txt": "title\ttags\r\nGreen tea\t007,NA\r\nIron kettle\tcafé\r\n".encode("utf-16"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "semicolons.csv": "id;title;tags\n1;Green tea;007, NA\n2;Iron, kettle;café\n",
    "stated.csv": "sep=|\ntitle|tags\nGreen tea|007,NA\nIron kettle|café\n",
    "line_breaks.csv": 'title,tags\n"Green\r\n\r\ntea","007,NA"\n"Iron ""kettle""",café\n',
    "blank_rows.csv": CSV.replace("\n", "\n\n,,\n"),
    "title.csv": 'Our "tags, by title,,\n\n' + CSV,
    "letter_case.csv": CSV.replace("title,tags", " Title ,TAGS"),
    "spare_columns.csv": CSV.replace("\n", ",,\n"),
    "joined.csv": CSV.replace("\n2", "\nid,title,tags\n2"),
    "joined_marked.csv": "\ufeff" + CSV.replace("\n2", '\n\ufeff"id","Title","Tags"\n2'),
    "mac_line_breaks.csv": CSV.replace("\n", "\r").replace("Green tea", '"Green\n\n\n\ntea"'),
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "pandas.csv": ",text,labels\n0,Green tea,\"['007', 'NA']\"\n1,Iron kettle,['café']\n",
    "two_texts.csv": 'title,body,tags\nGreen,tea,"007,NA"\nIron kettle,,café\n',
    "unquoted.tsv": 'text\tlabels\n"Green" tea\t007,NA\n"Iron kettle\tcafé\n',
    "clean.jsonl": JSONL,
    "json_no_suffix": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "letter_case.jsonl": JSONL.replace('"text"', '"Text"', 1),
    "fasttext.txt": FASTTEXT,
    "windows_fasttext.txt": "\ufeff" + FASTTEXT.replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_rows(name, write, as_text, any_block_size):
    path = write(SPELLINGS[name], name)
    data, schema = read_training(path, ReadOptions())
    assert as_text(data, schema) == ROWS
    assert as_text(read_labelled(path, schema), schema) == ROWS


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_streams_the_same_features(name, write):
    path = write(SPELLINGS[name], name)
    data, schema = read_training(path, ReadOptions())
    streamed = sparse.vstack([block.features for block in stream_rows(path, schema)], "csr")
    np.testing.assert_array_equal(streamed[streamed.getnnz(axis=1) > 0].toarray(), data.features.toarray())


def test_columns_separator_and_delimiter_are_settable(write, as_text):
    path = write("a~text~b~c\nGreen~no~tea~007|NA\nIron~no~kettle~café\n")
    options = ReadOptions(text_columns=("A", "b"), label_column="c", label_separator="|", delimiter="~")
    assert as_text(*read_training(path, options)) == ROWS
    _, schema = read_training(write(CSV, "whole.csv"), ReadOptions(label_separator=""))
    assert schema.label_names == ["007,NA", "café"]


def test_json_numbers_stay_as_written(write):
    _, schema = read_training(write('{"text": "a", "labels": [1.10, 1.1, 7]}\n'), ReadOptions())
    assert schema.label_names == ["1.1", "1.10", "7"]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.csv", "title,tags\na,b\nc,d,e\n", 3, "'c,d,e' has 3 cells"),
        ("a.csv", 'title,tags\n"a\nb",c\n"d,e\nf,g\n', 4, "never closed"),
        ("a.csv", 'title,tags\n"a"b,c\n', 2, "stray quote"),
        ("a.csv", "title,price\na,1\n", 1, "label_column"),
        ("a.csv", "x,y,tags\na,b,c\n", 1, "text_columns"),
        ("a.csv", "title,tags,category\na,b,c\n", 1, "label_column"),
        ("a.csv", "title,title,tags\na,b,c\n", 1, "2 columns are named"),
        ("a.csv", "green tea,drinks\n", 1, "no header"),
        ("a.csv", "title,tags\n", None, "no rows"),
        ("a.csv", "title,tags\na,\n", None, "no row has a label"),
        ("a.csv", "title,tags\n,a\n", None, "no row has any text"),
        ("a.csv", b"title,tags\ncaf\xe9,a\n", 2, "UTF-8"),
        ("a.jsonl", JSONL + '{"text": \n', 3, "not valid JSON"),
        ("a.csv", "title,tags\na,b\ntags,title\nc,d\n", 3, "another order"),
        ("a.jsonl", '{"text": "a", "labels": [{"b": "c", "d": "e"}]}', 1, "none is known"),
        ("a.jsonl", '{"text": "a", "labels": ["\\ud800"]}', 1, "surrogate"),
        ("a.txt", "__label__a b\n__label__ c\n", 2, "no name"),
        ("a.txt", "just some words\n", None, "plain text"),
    ],
)
def test_faults_name_their_line_and_cause(name, content, line, cause, write, any_block_size):
    with pytest.raises(DataError, match=cause) as caught:
        read_training(write(content, name), ReadOptions())
    assert caught.value.line == line


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Stock list\n" + CSV, "skipped line 1"),
        ("title,tags,,\na,b,,\nc,d,e,\n", "line 3: 'e' is past the header's last name"),
        (CSV + "Total,,\n", "1 of 3 rows has no labels"),
        ("title,tags\na,b|c\nd,e\n", "label_separator=|"),
        ("title,tags\na,Tea\nb,tea\nc,tea.\nd,pot\n", "2 labels differ from another only"),
    ],
)
def test_doubtful_files_are_warned_of(content, warning, write, caplog):
    path = write(content, "a.csv")
    for _ in ("parsed", "cached"):
        caplog.clear()
        read_training(path, ReadOptions())
        cache.wait_for_writes()
        assert caplog.text.count(warning) == 1


@pytest.mark.parametrize("seed", range(10))
def test_tables_survive_any_cell_across_blocks(seed, write, as_text, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(streams, "BLOCK_BYTES", rng.choice([9, 60, 300]))
    rows = [
        ({f'é"{rng.randrange(30)};x' for _ in range(2)}, {f"w{rng.randrange(60)}" for _ in range(4)})
        for _ in range(30)
    ]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=rng.choice(",;\t"))
    writer.writerow(["text", "labels"])
    for labels, words in rows:
        writer.writerow([rng.choice([" ", "\n", '"\n"', ",", ";\r\n\t"]).join(words), ",".join(labels)])
    assert as_text(*read_training(write(text.getvalue(), "a.csv"), ReadOptions())) == rows


def saved(matrix):
    file = io.BytesIO()
    sparse.save_npz(file, matrix, compressed=False)
    return file.getvalue()


XMC = b"3 9 7\n1,6 2:0.75 8:3\n4 qid:1 0:-2e1 # c\n 3:1\n"
SAMPLES = {
    "a.txt": XMC,
    "a.gz": gzip.compress(XMC, mtime=0),
    "trn_X_Xf.txt": b"2 9\n2:0.75 8:3\n0:1\n",
    "X.npz": saved(sparse.csr_matrix(np.eye(2))),
    "a.csv": CSV.encode(),
    "a.tsv": SPELLINGS["unquoted.tsv"].encode(),
    "pandas": SPELLINGS["pandas.csv"].encode(),
    "a.jsonl": JSONL.encode(),
    "a.json": f"[{JSONL.replace('}', '},', 1)}]".encode(),
    "fasttext": FASTTEXT.encode(),
}
SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\n\r\t ,;:\"'#[]{}\\-+.e0\xff\xc3"),
    *(
        b"99999999999",
        b"2147483646",
        b"nan",
        b"null",
        b"\\ud800",
        b"__label__",
        b"\xff\xfe",
        b"sep=",
        b"9" * 5000,
    ),
]


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_any_damaged_file_loads_or_raises_data_error(name, write, as_rows, monkeypatch):
    rng, options, refused = random.Random(name), ReadOptions(cache=False), 0
    write("2 3\n0:1\n2:1\n", "trn_X_Y.txt")
    write(SAMPLES["X.npz"], "Y.npz")
    _, schema = read_training(write(SAMPLES[name], name), options)
    for _ in range(120):
        monkeypatch.setattr(streams, "BLOCK_BYTES", rng.choice([24, 10_000]))
        content = bytearray(SAMPLES[name])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 1, 5, 99])] = rng.choice([*SPLINTERS, b"", rng.randbytes(3)])
        path = write(bytes(content), name)
        try:
            data, _ = read_training(path, options)
            assert as_rows(data)
            assert np.isfinite(data.features.data).all()
        except DataError:
            refused += 1
        try:
            assert all(block.features.shape[1] == schema.features for block in stream_rows(path, schema))
        except DataError:
            refused += 1
    assert refused
