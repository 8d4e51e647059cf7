import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

from jslide.config.files import read_settings_file
from jslide.config.keys import KEYS, Config
from jslide.errors import ConfigError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("typed", "nearest"), [("epoch", "epochs"), ("Batch-Size", "batch_size"), ("hiden", "hidden")]
)
def test_an_unknown_key_is_refused_with_the_nearest(typed, nearest):
    with pytest.raises(ConfigError, match=f"'{typed}'.*'{nearest}'"):
        Config.from_settings({typed: 1})


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        *(
            ("epochs", v, "a whole number of at least 1")
            for v in (0, 2.5, True, "3", [3], 10**400, float("inf"))
        ),
        *(("learning_rate", v, "above 0") for v in (0, -1, float("nan"), np.float32("inf"), "fast")),
        ("dropout", 1, "below 1"),
        ("hidden", [], "at least one width"),
        ("hidden", [8, 0], "each width"),
        ("loss", "hinge", "one of decoupled, softmax"),
        ("head", None, "one of"),
        ("normalize", 1, "true or false"),
        ("train", "", "a path"),
        ("seed", None, "whole number"),
    ],
)
def test_a_bad_value_is_refused_by_name(key, value, expected):
    with pytest.raises(ConfigError, match=expected) as caught:
        Config.from_settings({key: value})
    assert key in str(caught.value)


def test_values_become_plain_python():
    config = Config(
        hidden=np.array([8, 4]), epochs=np.int8(3), batch_size=1e3, dropout=0, normalize=np.False_
    )
    values = config.hidden, config.epochs, config.batch_size, config.dropout, config.normalize
    assert repr(values) == "((8, 4), 3, 1000, 0.0, False)"
    assert Config(hidden=8).hidden == (8,)
    assert Config.from_stored(config.settings()) == config


@pytest.mark.parametrize("settings", [{"sampler": "per_row", "tables": 0}, {"overlapping_digits": True}])
def test_keys_at_odds_are_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Config(**settings)


def test_the_docs_list_every_key_with_its_default_and_choices():
    pages = ((ROOT / "docs" / name).read_text("utf-8") for name in ("commands.md", "gslide.md"))
    page = "\n".join(text.partition("## Config keys")[2].partition("\n## ")[0] for text in pages)
    rows = {row[1]: row for row in re.finditer(r"(?m)^\| `(\w+)` \| (.*?) \| (.*) \|$", page)}
    assert sorted(rows) == sorted(KEYS)
    for field in (field for field in dataclasses.fields(Config) if field.name in KEYS):
        _, default, meaning = rows[field.name].groups()
        if isinstance(field.default, bool | str):
            assert default == f"`{str(field.default).lower()}`", field.name
        elif isinstance(field.default, int | float):
            assert float(default.replace(",", "")) == field.default, field.name
        if isinstance(choices := field.metadata.get("kind"), tuple):
            assert all(f"`{choice}`" in default + meaning for choice in choices), field.name


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_a_shipped_config_is_valid(path):
    assert Config.from_settings(read_settings_file(path)).train.startswith("data/")


@pytest.mark.parametrize(
    ("name", "a", "b"), [("wordnet", 0.55, 1.5), ("amazon-670k", 0.6, 2.6), ("wikilshtc-325k", 0.5, 0.4)]
)
def test_a_data_sets_config_leaves_training_to_the_defaults(name, a, b):
    expected = Config(
        train=f"data/{name}/train.txt", test=f"data/{name}/test.txt", propensity_a=a, propensity_b=b
    )
    assert Config.from_settings(read_settings_file(ROOT / "configs" / f"{name}.toml")) == expected


@pytest.mark.parametrize(
    ("key", "value", "becomes", "remedy"),
    [
        ("eps", 1e-40, "0", 1.2e-38),
        ("b2", 0.99999999, "1", 0.9999999),
        ("dropout", 0.99999999, "1", 0.9999999),
        ("scale", 1e39, "infinity", 3e38),
    ],
)
def test_what_float32_cannot_hold_is_refused_with_a_value_that_it_can(key, value, becomes, remedy):
    with pytest.raises(ConfigError, match=f"^{key} is .* rounds to {becomes}\\.") as caught:
        Config(**{key: value})
    assert float(str(caught.value).split()[-1].rstrip(".")) == remedy
    Config(**{key: remedy}, checkpoint_seconds=1e99)
