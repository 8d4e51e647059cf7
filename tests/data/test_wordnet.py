import tarfile

import pytest

from jslide import read_xmc
from jslide.data.sources import read_training
from jslide.data.wordnet import main
from jslide.io.options import ReadOptions

# Made-up entries in WordNet's layout. Each noun links to the next, and the last one to the adjective.
NOUNS = "  1 A licence line\n" + "".join(
    f"{i:08} 03 n 02 thing{i} 0 big_pot 0 001 @ {(i + 1) % 20:08} {'s' if i == 19 else 'n'} 0000 "
    "| a vessel  \n"
    for i in range(20)
)
FILES = {
    "data.noun": NOUNS,
    "data.verb": "00000000 29 v 01 brew 0 001 + 00000000 v 0101 01 + 02 00 | links only to itself\n",
    "data.adj": "00000000 00 s 01 hot(p) 0 001 + 00000003 n 0101 | very warm\n",
    "data.adv": "",
}


@pytest.fixture
def source(write, tmp_path):
    for name, text in FILES.items():
        write(text, f"WordNet/dict/{name}")
    return tmp_path / "WordNet"


def test_ids_and_text_hold_the_same_linked_rows(source, tmp_path, as_rows, as_text):
    main([str(source), str(out := tmp_path / "out")])
    names, rows = (out / "labels.txt").read_text().split(), []
    for split in ("train", "test"):
        text = as_text(*read_training(out / f"{split}.ft.txt", ReadOptions()))
        numbered = as_rows(read_xmc(out / f"{split}.txt"))
        assert [{names[i] for i in labels} for labels, _ in numbered] == [labels for labels, _ in text]
        assert all(sum(value**2 for value in x.values()) == pytest.approx(1, abs=1e-3) for _, x in numbered)
        rows += text
    assert len(rows) == 21
    assert ({"hot.a00000000"}, {"thing19", "big", "pot", "a", "vessel"}) in rows
    assert ({"thing3.n00000003"}, {"hot", "very", "warm"}) in rows


def test_an_archive_gives_the_same_files_as_a_folder(source, tmp_path):
    with tarfile.open(tmp_path / "wn.tar.gz", "w:gz") as archive:
        archive.add(source, "WordNet-3.0")
    main([str(source / "dict"), str(tmp_path / "a")])
    main([str(tmp_path / "wn.tar.gz"), str(tmp_path / "b")])
    first, second = ({file.name: file.read_bytes() for file in (tmp_path / out).iterdir()} for out in "ab")
    assert len(first) == 5
    assert first == second


@pytest.mark.parametrize(
    ("given", "nouns", "cause"),
    [
        ("absent", NOUNS, "no such file"),
        ("dict/data.noun", NOUNS, "not a tar archive"),
        ("", NOUNS[: NOUNS.index("00000019 03")], "cut short"),
        ("", NOUNS + "nonsense\n", "line 22"),
    ],
    ids=["missing", "no archive", "cut short", "faulty line"],
)
def test_a_bad_source_exits_with_its_cause(given, nouns, cause, source, tmp_path, capsys):
    (source / "dict/data.noun").write_text(nouns)
    with pytest.raises(SystemExit, match="2"):
        main([str(source / given), str(tmp_path / "out")])
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
