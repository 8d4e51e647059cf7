"""G-SLIDE's JSON configs, as the jslide settings that train the same algorithm. See docs/gslide.md."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from typing import Any

from jslide.config.digits import most_digits, wta_base
from jslide.config.keys import KEYS, check_value
from jslide.errors import ConfigError

_RENAMED = {
    "train_fname": "train",
    "test_fname": "test",
    "input_size": "features",
    "max_batch_size": "batch_size",
    "K": "digits",
    "L": "tables",
    "bin_size": "bin_size",
    "bucket_capacity": "bucket_capacity",
    "threshold": "threshold",
    "min_softmax_act_num": "min_active_labels",
    "lr": "learning_rate",
    "BETA1": "b1",
    "BETA2": "b2",
    "rebuild_period": "rebuild_rows",
    "reshuffle_period": "reshuffle_rows",
    "epoch_num": "epochs",
}
_REQUIRED = (*_RENAMED, "node_num_per_layer", "max_act_nums")
_UNUSED = (
    # A batch's capacities come from the data.
    "max_input_num",
    "max_label_num",
    # CUDA launch tuning.
    "thread_num",
    "tbl_num_per_tile",
    "tbl_num_per_thread",
    # G-SLIDE no longer reads these itself, but files from its repository have them.
    "bucket_num_per_tbl",
    "input_capacity",
    "label_capacity",
    "linked_bucket_num_per_tbl",
    "linked_pool_size",
    "node_capacity_per_layer",
)
_KNOWN = frozenset(_REQUIRED + _UNUSED)

# What G-SLIDE's code fixes.
_ALGORITHM = {
    "sampler": "per_row",
    "hash": "wta",
    "overlapping_digits": True,
    "activation": "relu",
    "head": "dot",
    "output_bias": True,
    "normalize": False,
    "dropout": 0.0,
    "input_dropout": 0.0,
    "init_scale": 0.01,
    "bias_init_scale": 0.01,
    "weights_dtype": "float32",
    "neighbours": 0,
    "ranker": False,
    "loss": "softmax",
    "label_weight_power": 1.0,
    "schedule": "constant",
    "eps": 1e-8,
    "weight_decay": 0.0,
    "second_moment": "element",
    "valid_rows": 0,
    "test_each_epoch": True,
}

# One that is never closed matches too, or the search would start again at each later quote or slash.
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"?|(//[^\n]*|/\*.*?\*/)|/\*.*', re.DOTALL)


def strip_comments(text: str) -> str:
    """JSON with blanks for the // and /* */ comments that G-SLIDE allows. Lines and columns do not move."""
    return _STRING_OR_COMMENT.sub(lambda found: re.sub(".", " ", found[1]) if found[1] else found[0], text)


def is_gslide(settings: Mapping[str, Any]) -> bool:
    """By majority, so that one stray key, such as `lr` in a jslide config, is reported as just that."""
    theirs, ours = settings.keys() & _KNOWN.difference(KEYS), settings.keys() & set(KEYS).difference(_KNOWN)
    return "node_num_per_layer" in settings or len(theirs) > max(len(ours), 2)


def translate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings for `Config.from_settings`. Each error names G-SLIDE's key."""
    _check_keys(settings)
    layers, capacities = settings["node_num_per_layer"], settings["max_act_nums"]
    if not isinstance(layers, list) or len(layers) < 2:
        raise ConfigError(
            "node_num_per_layer must list the hidden widths, then the labels, as in [128, 670091]; "
            f"got {layers!r}."
        )
    if not isinstance(capacities, list) or len(capacities) != len(layers):
        raise ConfigError(
            f"max_act_nums must list a number for each of the {len(layers)} layers in node_num_per_layer; "
            f"got {capacities!r}."
        )
    translated = {ours: _checked(theirs, ours, settings[theirs]) for theirs, ours in _RENAMED.items()}
    translated["hidden"] = list(_checked("node_num_per_layer", "hidden", layers[:-1]))
    translated["labels"] = _checked("the last of node_num_per_layer", "labels", layers[-1])
    translated["active_labels"] = _checked("the last of max_act_nums", "active_labels", capacities[-1])
    _check_agreement(translated)
    return {**translated, **_ALGORITHM}


def _check_keys(settings: Mapping[str, Any]) -> None:
    for key in settings:
        if key in _KNOWN:
            continue
        if key in KEYS:
            raise ConfigError(f"{key!r} is a jslide key, in a G-SLIDE config. Give it as --set {key}=VALUE.")
        spellings = {known.lower(): known for known in _KNOWN}
        nearest = spellings[difflib.get_close_matches(key.lower(), spellings, n=1, cutoff=0)[0]]
        raise ConfigError(f"unknown G-SLIDE config key {key!r}. The nearest valid one is {nearest!r}.")
    if missing := [key for key in _REQUIRED if settings.get(key) is None]:
        raise ConfigError(f"the G-SLIDE config has no value for {', '.join(missing)}. Add what is missing.")


def _checked(theirs: str, ours: str, value: Any) -> Any:
    if value is None:  # which Config would take to mean: derive it
        raise ConfigError(f"{theirs} must be a whole number; got null.")
    try:
        return check_value(ours, value)
    except ConfigError as error:
        raise ConfigError(str(error).replace(ours, theirs, 1)) from None


def _check_agreement(translated: Mapping[str, Any]) -> None:
    tables, threshold, bin_size = translated["tables"], translated["threshold"], translated["bin_size"]
    if threshold > tables:
        raise ConfigError(
            f"threshold is {threshold}, but L is {tables}: no label is in more than L buckets. "
            "Raise L or lower threshold."
        )
    least, capacity = translated["min_active_labels"], translated["active_labels"]
    if min(least, translated["labels"]) > capacity:
        raise ConfigError(
            f"min_softmax_act_num is {least:,}, but the last of max_act_nums has room for only {capacity:,}. "
            "Lower the first or raise the second."
        )
    if translated["digits"] > (most := most_digits(bin_size, wta_base(bin_size, overlapping_digits=True))):
        raise ConfigError(
            f"K is {translated['digits']}, which with bin_size {bin_size} is too many digits for a 32-bit "
            f"bucket id. Set K to at most {most}."
        )
