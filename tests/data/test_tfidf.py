import random

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from jslide.data.sources import read_training
from jslide.errors import DataError
from jslide.io import matrices, streams
from jslide.io.options import ReadOptions


@pytest.mark.parametrize("ngrams", [1, 3])
def test_equals_scikit_learns_vectorizer(ngrams, write, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 100)
    monkeypatch.setattr(matrices, "SLICE_ROWS", 7)
    rng = random.Random(0)
    words = ["Tea", "tea,", "a", "CAFÉ", "it's", "007", "чай", *(f"w{i}" for i in range(40))]
    texts = [" ".join(rng.choices(words, k=rng.randrange(9))) for _ in range(60)]
    path = write("".join(f"__label__x {text}\n" for text in texts))
    data, schema = read_training(path, ReadOptions(ngrams=ngrams))
    reference = TfidfVectorizer(
        token_pattern=r"\w+", ngram_range=(1, ngrams), sublinear_tf=True, smooth_idf=False
    )
    expected = reference.fit_transform(texts).toarray()
    assert schema.featurizer.vocabulary == reference.get_feature_names_out().tolist()
    np.testing.assert_allclose(data.features.toarray(), expected, atol=1e-6)
    np.testing.assert_allclose(schema.featurizer.transform(texts).features.toarray(), expected, atol=1e-6)
    one_by_one = sparse.vstack([schema.featurizer.transform([text]).features for text in texts])
    assert (one_by_one != data.features).nnz == 0
    with pytest.raises(DataError, match="list of strings"):
        schema.featurizer.transform("tea")


def test_the_cap_keeps_the_commonest_terms(write, caplog):
    path = write("__label__x a a a z m\n__label__x z m\n__label__x z b\n")
    data, schema = read_training(path, ReadOptions(max_vocabulary=2))
    assert schema.featurizer.vocabulary == ["m", "z"]
    assert data.features[2].toarray().tolist() == [[0, 1]]
    assert "2 rarest terms" in caplog.text
