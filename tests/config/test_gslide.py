import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jslide.config.gslide import is_gslide, strip_comments, translate
from jslide.config.keys import Config
from jslide.errors import ConfigError

ROOT = Path(__file__).parents[2]


def shipped(name="amazon-670k"):
    return json.loads((ROOT / f"configs/gslide-{name}.json").read_text())


def test_each_key_reaches_its_own_setting():
    theirs = {
        "train_fname": "a.txt", "test_fname": "b.txt", "input_size": 1000, "max_batch_size": 16,
        "node_num_per_layer": [64, 32, 900], "max_act_nums": [64, 32, 300], "K": 3, "L": 7, "bin_size": 4,
        "bucket_capacity": 20, "threshold": 2, "min_softmax_act_num": 100, "lr": 0.01, "BETA1": 0.8,
        "BETA2": 0.95, "rebuild_period": 160, "reshuffle_period": 480, "epoch_num": 5,
    }  # fmt: skip
    assert Config.from_settings(translate(theirs)) == Config(
        train="a.txt", test="b.txt", features=1000, hidden=(64, 32), labels=900, batch_size=16,
        active_labels=300, digits=3, tables=7, bin_size=4, bucket_capacity=20, threshold=2,
        min_active_labels=100, learning_rate=0.01, b1=0.8, b2=0.95, rebuild_rows=160, reshuffle_rows=480,
        epochs=5, sampler="per_row", hash="wta", overlapping_digits=True, activation="relu", head="dot",
        output_bias=True, normalize=False, dropout=0, input_dropout=0, init_scale=0.01, bias_init_scale=0.01,
        neighbours=0, ranker=False, loss="softmax", label_weight_power=1, schedule="constant", eps=1e-8,
        second_moment="element", valid_rows=0, test_each_epoch=True,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("amazon-670k", (670_091, 256, 5480, 6, 50)), ("wikilshtc-325k", (325_056, 128, 45_056, 5, 350))],
)
def test_the_published_settings_load(name, wanted):
    assert is_gslide(shipped(name))
    config = Config.from_settings(translate(shipped(name)))
    assert (config.labels, config.batch_size, config.active_labels, config.digits, config.tables) == wanted


def test_the_wordnet_config_is_the_same_algorithm():
    settings = tomllib.loads((ROOT / "configs/gslide-wordnet.toml").read_text())
    assert not is_gslide(settings)
    ours, theirs = Config.from_settings(settings).settings(), Config(**translate(shipped())).settings()
    assert {key for key in ours if ours[key] != theirs[key]} == {
        *("train", "test", "features", "labels", "active_labels", "min_active_labels"),
        *("digits", "overlapping_digits", "learning_rate", "epochs"),
    }


def test_keys_that_have_no_effect():
    changed = shipped() | {"linked_pool_size": 6400, "linked_bucket_num_per_tbl": 6400, "max_input_num": 1}
    del changed["thread_num"], changed["max_label_num"]
    assert translate(changed) == translate(shipped())


def test_a_stray_key_does_not_change_the_kind_of_config():
    assert not is_gslide({})
    assert not is_gslide({"lr": 0.1})
    assert not is_gslide({"lr": 0.1, "K": 4, "bin_size": 8, "threshold": 1, "epochs": 3})
    misspelt = shipped() | {"epochs": 3}
    misspelt["nodes_per_layer"] = misspelt.pop("node_num_per_layer")
    assert is_gslide(misspelt)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta1": 0.9}, "'beta1'.*nearest.*'BETA1'"),
        ({"epoch_nums": 1}, "'epoch_nums'.*nearest.*'epoch_num'"),
        ({"seed": 1}, "--set seed="),
        ({"K": None, "lr": None}, "no value for K, lr"),
        ({"K": 2.5}, "^K must be a whole number"),
        ({"K": 15}, "K to at most 14"),
        ({"lr": "fast"}, "^lr must be a number above 0"),
        ({"BETA2": 1}, "^BETA2 must be"),
        ({"train_fname": 3}, "^train_fname must be a path"),
        ({"L": 0}, "L is 0"),
        ({"threshold": 51}, "threshold is 51, but L is 50"),
        ({"min_softmax_act_num": 6000}, "min_softmax_act_num is 6,000.*max_act_nums.*5,480"),
        ({"node_num_per_layer": [670091]}, "node_num_per_layer must list"),
        ({"node_num_per_layer": [0, 9]}, "each width in node_num_per_layer"),
        ({"node_num_per_layer": [128, None]}, "last of node_num_per_layer"),
        ({"max_act_nums": [5480]}, "max_act_nums.*2 layers"),
        ({"max_act_nums": [128, -1]}, "last of max_act_nums must be"),
    ],
)
def test_errors_name_the_key_in_the_file(change, message):
    with pytest.raises(ConfigError, match=message):
        translate(shipped() | change)


def test_a_missing_key_is_named():
    settings = shipped()
    del settings["reshuffle_period"]
    with pytest.raises(ConfigError, match="no value for reshuffle_period"):
        translate(settings)


def test_comments_go_and_strings_stay():
    text = '{\n  // "K": 1, /*\n  "K": /* a\n "b */ 2,\n  "path": "a//b/*c*/\\"//" // "end\n}'
    stripped = strip_comments(text)
    assert json.loads(stripped) == {"K": 2, "path": 'a//b/*c*/"//'}
    assert [len(line) for line in stripped.split("\n")] == [len(line) for line in text.split("\n")]


def test_the_docs_name_every_key():
    page = (ROOT / "docs/gslide.md").read_text()
    assert [key for key in [*shipped(), *translate(shipped())] if f"`{key}" not in page] == []


def test_jax_is_not_imported():
    code = "import sys, jslide.config.gslide; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
