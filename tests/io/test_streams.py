import bz2
import gzip
import io
import lzma
import tarfile

import pytest

from jslide.data.loading import read_xmc
from jslide.errors import DataError
from jslide.io import streams
from jslide.io.streams import TextFile

TEXT = "".join(f"línea {i} 茶\n" for i in range(40))
COMPRESSORS = [gzip.compress, lzma.compress, bz2.compress]


def read(path, encoding="utf-8"):
    text = ""
    with TextFile(path, encoding) as file:
        file.head()
        for block in file:
            assert (block.first, block.data[-1:]) == (text.count("\n") + 1, b"\n")
            text += file.decode(block)
    return text


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compression_is_told_from_the_content(compress, write, any_block_size):
    assert read(write(compress(TEXT.encode()) * 2)) == TEXT * 2


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_cut_archive_is_refused(compress, write):
    with pytest.raises(DataError, match="cut short"):
        read(write(compress(TEXT.encode())[:-9]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_marked_encodings_need_no_setting(encoding, write, any_block_size):
    assert read(write(TEXT.encode(encoding))) == TEXT


def test_another_encoding_must_be_named(write, any_block_size):
    path = write("tea\ncafé noir\n".encode("cp1252"))
    with pytest.raises(DataError, match=r"line 2.*encoding=cp1252"):
        read(path)
    assert read(path, "cp1252") == "tea\ncafé noir\n"


def test_a_line_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 16)
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 100)
    assert read(write("a\n" + "b" * 100)) == "a\n" + "b" * 100 + "\n"
    with pytest.raises(DataError, match=r"line 2.*longer than the limit"):
        read(write("a\n" + "b" * 101 + "\nc\n"))


def test_other_kinds_of_file_are_named(write, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(write(TEXT), "data.txt")
    for content, kind in [
        (b"PK\x03\x04...", "Excel"),
        (b"PAR1\x15\x04", "Parquet"),
        (packed.getvalue(), "tar"),
    ]:
        with pytest.raises(DataError, match=kind):
            read(write(content))
    with pytest.raises(DataError, match="folder"):
        read(tmp_path)
    with pytest.raises(DataError, match="no such file"):
        read(tmp_path / "absent")


def test_standard_input_may_be_compressed(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT.encode()))))
    assert read("-") == TEXT


@pytest.mark.parametrize("blank", [b"\n", b" \r\n"])
def test_endless_blank_lines_are_refused_before_the_file_ends(blank, write, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 100)
    monkeypatch.setattr(streams, "MAX_BLANK_LINES", 1000)
    assert read(write((blank * 900 + b"a\n") * 3)).count("a") == 3
    with pytest.raises(DataError, match="lines in a row are blank") as caught:
        read(write(gzip.compress(b"a\n" + blank * 100_000)))
    assert caught.value.line < 1200


def test_so_are_endless_comments(write, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 100)
    monkeypatch.setattr(streams, "MAX_BLANK_LINES", 1000)
    with pytest.raises(DataError, match="only comments"):
        read_xmc(write("#\n" * 100_000))
