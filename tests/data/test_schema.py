import copy
import json

import numpy as np
import pytest

from jslide.data.schema import Schema
from jslide.data.tfidf import Featurizer
from jslide.errors import ModelError
from jslide.io.options import ReadOptions

FEATURIZER = Featurizer(["tea", "green tea"], np.float32([3, 4]), ngrams=2, word_rule=2)
TEXT = Schema(2, 2, ["a\n茶", "007"], FEATURIZER, options=ReadOptions(text_columns=("title",)))


def test_round_trip(tmp_path):
    Schema(3, 4, declared=True).save(tmp_path / "ids")
    assert Schema.load(tmp_path / "ids") == Schema(3, 4, declared=True)
    TEXT.save(tmp_path)
    loaded = Schema.load(tmp_path)
    assert (loaded.label_names, loaded.options) == (TEXT.label_names, TEXT.options)
    np.testing.assert_allclose(loaded.featurizer.transform(["Green tea"]).features.toarray(), [[0.6, 0.8]])


def test_format_1_loads(write, tmp_path):
    summary = {"version": 1, "features": 2, "labels": 1, "declared": False, "named": True, "ngrams": 1}
    write(json.dumps(summary | {"options": {"label_separator": "|"}}), "schema.json")
    write('["x"]', "label_names.json")
    write('["a", "b"]', "vocabulary.json")
    np.save(tmp_path / "idf.npy", np.float32([3, 4]))
    schema = Schema.load(tmp_path)
    assert (schema.label_names, schema.options.label_separator) == (["x"], "|")
    np.testing.assert_allclose(schema.featurizer.transform(["B++ a"]).features.toarray(), [[0.6, 0.8]])


@pytest.mark.parametrize(
    "name", ["schema.json", "label_names.json", "vocabulary.json", "idf.npy", "fields.json"]
)
def test_a_cut_or_missing_file_is_named(name, tmp_path):
    TEXT.save(tmp_path)
    path = tmp_path / name
    for damage in (lambda: path.write_bytes(path.read_bytes()[:-2]), path.unlink):
        damage()
        with pytest.raises(ModelError, match=f"{name} is missing or damaged"):
            Schema.load(tmp_path)


def test_a_newer_format_is_refused(write, tmp_path):
    write('{"version": 99}', "schema.json")
    with pytest.raises(ModelError, match="Upgrade"):
        Schema.load(tmp_path)


def test_a_schema_as_release_0_1_pickled_it_keeps_its_word_rule(tmp_path):
    schema = copy.deepcopy(TEXT)
    for part in (schema.featurizer, schema.options):
        del part.__dict__["word_rule"]
    schema.save(tmp_path)
    assert schema.reading({}).word_rule == Schema.load(tmp_path).featurizer.word_rule == 1
