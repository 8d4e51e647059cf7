import numpy as np
import pytest

from jslide.config import Config
from jslide.data.hierarchy import MOST_LEVELS, Hierarchy
from jslide.data.label_text import read_meanings
from jslide.data.schema import Schema
from jslide.data.sources import read_labelled, read_training
from jslide.errors import ConfigError, DataError
from jslide.training.inputs import prepared

HEADER = "label,text,synonyms,parents,replaced_by\n"


@pytest.fixture
def prepare(tmp_path):
    def prepare(rows, vocabulary=None, **settings):
        (tmp_path / "rows.csv").write_text("text,labels\n" + rows)
        config, meanings = Config.from_settings(settings), "auto"
        if vocabulary:
            (tmp_path / "v.csv").write_text(HEADER + vocabulary)
            meanings = read_meanings(str(tmp_path / "v.csv"), "utf-8")
        return prepared(config, *read_training(tmp_path / "rows.csv", config), meanings, None)

    return prepare


def labels_of(data, schema):
    names = [*schema.label_names, *data.unknown_labels]
    return [sorted(names[i] for i in row.indices) for row in data.labels]


def test_retired_labels_are_mapped_or_dropped_with_a_count_also_after_saving(prepare, tmp_path, caplog):
    vocabulary = "a,ant,,,\nb,bee,,,\nold,emmet,,,older\nolder,,,,a\nboth,,,,a|b\nc,cub,,old,\n"
    _, data, schema = prepare('x,"old,a"\ny,both\nz,b\n', vocabulary)
    assert labels_of(data, schema) == [["a"], ["a", "b"], ["b"]] and schema.label_names == ["a", "b", "c"]
    assert "2 uses of retired labels" in caplog.text
    assert (schema.vocabulary.parents, schema.vocabulary.synonyms) == ({"c": ["a"]}, {"a": ["emmet"]})
    schema.vocabulary.retired["gone"] = []
    schema.save(tmp_path / "schema")
    (tmp_path / "test.csv").write_text('text,labels\nx,"older,gone"\ny,"gone,new"\n')
    schema = Schema.load(tmp_path / "schema")
    assert labels_of(read_labelled(tmp_path / "test.csv", schema), schema) == [["a"], ["new"]]
    assert "1 mapped to their replacements, and 2 dropped" in caplog.text


def test_synonyms_are_examples_but_no_rows_and_their_words_are_kept(prepare):
    _, data, schema = prepare("red ant,a\nred bee,b\n", "a,ant,emmet,,\nb,bee,,,\n", min_word_rows=2)
    assert data.labels.shape[0] == 2 and data.examples.texts[2:] == ["ant", "emmet"]
    assert labels_of(data.synonyms, schema) == [["a"], ["a"]]
    assert (data.synonyms.features != schema.featurizer.transform(["ant", "emmet"]).features).nnz == 0


def test_paths_make_a_hierarchy_and_keep_their_commas(prepare):
    woks = "Home > Kitchen > Pots, Pans & Woks"
    _, data, schema = prepare(f'wok,"{woks}"\nlamp,Home > Light|Garden\n', path_separator=" > ")
    assert labels_of(data, schema) == [[woks], ["Garden", "Home > Light"]]
    parents = {woks: ["Home > Kitchen"], "Home > Kitchen": ["Home"], "Home > Light": ["Home"]}
    assert schema.vocabulary.parents == parents and schema.vocabulary.titles[woks] == "Pots, Pans & Woks"
    _, _, schema = prepare("wok,7\n", "7,Home > Woks,,,\n1,Home,,,\n", path_separator=" > ")
    assert schema.vocabulary.parents == {"7": ["1"]}


@pytest.mark.parametrize(
    ("rows", "vocabulary", "message"),
    [
        (
            "x,a\n",
            "a,ant,,b,\nb,bee,,c,\nc,cub,,b,\n",
            "v.csv: the labels' parents form a cycle: .*'c' -> 'b'",
        ),
        ("x,a\n", "a,ant,,a,\n", "cycle: 'a' -> 'a'"),
        ("x,a\n", "a,ant,,bug,\n", "the parent of 'a' is 'bug', which is no label"),
        ("x,a\n", "a,ant,,,bug\n", "the replacement of 'a' is 'bug'"),
        ("x,a\n", "a,ant,,,\nb,,,,c\nc,,,,b\n", "replacements form a cycle"),
        ("x,0\n", "".join(f"{n},a,,{n + 1},\n" for n in range(MOST_LEVELS)) + f"{MOST_LEVELS},a,,,", "limit"),
        (f"x,{'a > ' * 10_000}b\n", None, "10,001 levels deep"),
        ("x,a >  > b\n", None, "empty step"),
        ('x,"a > b, a > c"\n', None, "label_separator=,"),
    ],
    ids=range(9),
)
def test_a_faulty_hierarchy_is_refused_by_name(prepare, rows, vocabulary, message):
    with pytest.raises(DataError, match=message):
        prepare(rows, vocabulary, path_separator=None if vocabulary else " > ")


def test_languages_are_codes():
    assert Config(languages=["de-AT", "EN", "de"]).languages == ("de", "en")
    with pytest.raises(ConfigError, match="codes of languages"):
        Config(languages="German")


def test_a_label_with_two_parents_counts_once_for_their_common_ancestor():
    ids = {name: i for i, name in enumerate("rabxy")}
    hierarchy = Hierarchy.of({"a": ["r"], "b": ["r"], "x": ["a", "b"], "y": ["b"]}, ids)
    found = np.array([[3, 4, -1]]), np.array([[0.5, 0.25, 0]])
    assert hierarchy.levels.tolist() == [1, 2, 2, 3, 3]
    assert hierarchy.rolled_up(*found, is_single=True).toarray().tolist() == [[0.75, 0.5, 0.75, 0.5, 0.25]]
    assert hierarchy.rolled_up(*found, is_single=False).toarray().tolist() == [[0.5, 0.5, 0.5, 0.5, 0.25]]
