import pytest

from jslide.errors import ConfigError
from jslide.io.options import ReadOptions


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("format", "xml"),
        ("text_columns", [1.5]),
        ("label_column", ""),
        ("id_column", ["a"]),
        ("label_column", []),
        ("numeric_columns", None),
        ("header", None),
        ("multi_hot", "yes"),
        ("word_rule", 3),
        ("label_separator", None),
        ("delimiter", ";;"),
        ("encoding", "hex"),
        ("ngrams", 0),
        ("max_vocabulary", 1.5),
        ("cache", "no"),
    ],
)
def test_a_bad_value_names_its_key(key, value):
    with pytest.raises(ConfigError, match=f"^{key} must"):
        ReadOptions(**{key: value})


def test_shell_friendly_spellings():
    assert ReadOptions(text_columns="a", delimiter="tab") == ReadOptions(text_columns=("a",), delimiter="\t")


def test_a_column_has_one_kind():
    with pytest.raises(ConfigError, match="'a' is named twice"):
        ReadOptions(category_columns=["a"], numeric_columns=["a"])
