import pytest

from jslide.io import cache, streams


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("JSLIDE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SPARE_BYTES", 0)
    yield tmp_path / "cache"
    cache.wait_for_writes()


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(params=[streams.BLOCK_BYTES, 5], ids=["one block", "tiny blocks"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", request.param)


@pytest.fixture
def as_rows():
    """A dataset as (labels, {feature: value}) pairs, once its matrices are seen to be in canonical form."""

    def rows_of(matrix):
        assert (matrix.data.dtype, matrix.indices.dtype, matrix.indptr.dtype) == ("float32", "int32", "int32")
        for start, end in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True):
            ids = matrix.indices[start:end].tolist()
            assert ids == sorted(set(ids))
            assert all(0 <= i < matrix.shape[1] for i in ids)
            yield dict(zip(ids, matrix.data[start:end].tolist(), strict=True))

    def as_rows(data):
        assert (data.labels.data == 1).all()
        return [(list(y), x) for y, x in zip(rows_of(data.labels), rows_of(data.features), strict=True)]

    return as_rows


@pytest.fixture
def as_text(as_rows):
    """A text dataset as (label names, terms) pairs."""

    def as_text(data, schema):
        terms = schema.featurizer.vocabulary
        return [({schema.label_names[i] for i in y}, {terms[i] for i in x}) for y, x in as_rows(data)]

    return as_text
