"""The settings of a training run: read from a file and from flags, and checked without importing JAX."""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jslide.errors import ConfigError
from jslide.io.options import LIST_KEYS, STORED_ONLY, ReadOptions
from jslide.io.vocabulary import distinct, language_of


def _key(kind: Any, default: Any = None, least: float = -math.inf, most: float = math.inf) -> Any:
    """`kind` is a type, a tuple of the words allowed, or `list` for whole numbers."""
    return dataclasses.field(default=default, metadata={"kind": kind, "least": least, "most": most})


_TEXT = "text"  # any, where `str` is a path
_LANGUAGES = "languages"  # a list of their codes
_MOST = 2**31 - 2
_BELOW_ONE = math.nextafter(1, 0)
_ABOVE_ZERO = math.nextafter(0, 1)
_FLOAT32 = np.finfo(np.float32)
_HOST_KEYS = ("checkpoint_seconds", "propensity_a", "propensity_b")  # the other numbers go to a device


@dataclass(frozen=True)
class Config(ReadOptions):
    """Each field is a config key, described in docs/commands.md. None means: derive it from the data."""

    # Files
    train: str | None = _key(str)
    test: str | None = _key(str)
    valid: str | None = _key(str)
    filter: str | None = _key(str)
    label_text: str = _key(str, "auto")  # or "none", or a file
    init_from: str | None = _key(str)
    out: str | None = _key(str)
    features: int | None = _key(int, None, 1, _MOST)  # sizes that the training data is checked against
    labels: int | None = _key(int, None, 1, _MOST)

    # Labels
    single_label: bool | None = _key(bool)
    languages: tuple[str, ...] = _key(_LANGUAGES, ())
    path_separator: str | None = _key(_TEXT)  # between the steps of a label such as "Home > Kitchen"

    # Network
    subwords: bool = True
    min_word_rows: int | None = _key(int, None, 1, _MOST)
    hidden: tuple[int, ...] | None = _key(list, None, 1, 16_384)
    activation: str = _key(("linear", "relu"), "linear")
    head: str = _key(("cosine", "dot"), "cosine")
    scale: float | None = _key(float, None, _ABOVE_ZERO)  # of the cosine
    output_bias: bool = _key(bool, False)
    normalize: bool = _key(bool, True)  # scale each input row to length 1
    value_power: float | None = _key(float, None, _ABOVE_ZERO, 1)
    lead_weight: float = _key(float, 8.0, 1, 100)  # of a text's first words
    dropout: float | None = _key(float, None, 0, _BELOW_ONE)
    input_dropout: float | None = _key(float, None, 0, _BELOW_ONE)
    init_scale: float = _key(float, 0.01, _ABOVE_ZERO)
    bias_init_scale: float = _key(float, 0.0, 0)
    weights_dtype: str = _key(("float32", "bfloat16"), "float32")
    mixed_precision: bool | None = _key(bool)  # the tables train in bfloat16, and are saved in weights_dtype
    full_precision: bool = _key(bool, False)  # save the tables in weights_dtype, and not in 8 bits
    neighbours: int | None = _key(int, None, 0, 1024)
    ranker: bool = _key(bool, True)
    ranker_rows: int | None = _key(int, None, 100, 1 << 20)  # held out to fit it on

    # Pretrained encoder
    encoder: str | None = _key(str)  # a Hugging Face name, or a folder
    finetune: bool = _key(bool, True)
    max_tokens: int | None = _key(int, None, 1, 1 << 16)
    query_prefix: str | None = _key(_TEXT)  # goes before each row's text
    label_prefix: str | None = _key(_TEXT)
    mining: str = _key(("auto", "tables", "exact", "none"), "auto")
    encoder_epochs: int | None = _key(int, None, 1, 1_000_000)
    encoder_batch_size: int | None = _key(int, None, 1, 1 << 20)
    encoder_learning_rate: float | None = _key(float, None, _ABOVE_ZERO)

    # Loss and optimizer
    loss: str | None = _key(("decoupled", "softmax"))
    label_weight_power: float = _key(float, 0.6, 0, 1)  # each of a row's n labels weighs n ** -power
    epochs: int | None = _key(int, None, 1, 1_000_000)
    batch_size: int | None = _key(int, None, 1, 1 << 20)
    learning_rate: float | None = _key(float, None, _ABOVE_ZERO)
    schedule: str = _key(("linear", "constant"), "linear")
    b1: float | None = _key(float, None, 0, _BELOW_ONE)
    b2: float | None = _key(float, None, 0, _BELOW_ONE)
    eps: float | None = _key(float, None, _ABOVE_ZERO)
    weight_decay: float = _key(float, 0.0, 0)
    second_moment: str | None = _key(("element", "row"))
    rehearse: bool = _key(bool, True)  # with init_from: keep what the base model knew
    append: bool = _key(bool, False)  # with init_from: a new row never replaces one that it repeats
    seed: int = _key(int, 0, 0, _MOST)

    # Sampler
    sampler: str = _key(("shared", "per_row", "full"), "shared")
    active_labels: int | None = _key(int, None, 1, _MOST)  # capacity of the batch's set, or of a row's
    hard_negatives: int | None = _key(int, None, 0, 64)  # of a row: the labels nearest to one of its own
    weigh_draws: bool | None = _key(bool)  # by their probability, which makes the sampled sum unbiased
    tables: int | None = _key(int, None, 0, 4096)
    hash: str = _key(("simhash", "wta", "densified_wta", "minhash"), "simhash")
    digits: int | None = _key(int, None, 1, 30)
    bin_size: int = _key(int, 8, 2, 256)
    overlapping_digits: bool = _key(bool, False)
    bucket_capacity: int | None = _key(int, None, 1, 65_536)
    threshold: int = _key(int, 1, 1, 4096)  # per_row: the buckets that a label must be found in
    min_active_labels: int | None = _key(int, None, 0, _MOST)  # per_row: random labels fill up to this
    rebuild_rows: int | None = _key(int, None, 1)
    reshuffle_rows: int | None = _key(int, None, 1)

    # Validation and metrics
    valid_rows: int | None = _key(int, None, 0, _MOST)
    split_rule: int = 2  # which rows are held out; only a stored run has another
    patience: int | None = _key(int, None, 0)
    test_each_epoch: bool = _key(bool, False)
    propensity_a: float = _key(float, 0.55, _ABOVE_ZERO)
    propensity_b: float = _key(float, 1.5, _ABOVE_ZERO)

    # Machine
    backend: str = _key(("auto", "xla", "pallas", "mosaic", "triton", "interpret"), "auto")
    defaults_for: str | None = _key(("cpu", "gpu"))
    devices: int | None = _key(int, None, 1)
    data_on_device: bool | None = _key(bool)
    checkpoint_seconds: float = _key(float, 600.0, 0)
    tensorboard: bool = _key(bool, False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(self):
            if field.metadata:
                object.__setattr__(self, field.name, check_value(field.name, getattr(self, field.name)))
        if self.sampler == "per_row" and self.tables == 0:
            raise ConfigError("the per_row sampler needs tables. Set tables above 0, or sampler to shared.")
        if self.path_separator and self.path_separator.strip() == self.label_separator.strip() != "":
            raise ConfigError(
                f"{self.label_separator!r} is both label_separator and path_separator. Set label_separator "
                "to another mark, or to '' for one label a cell."
            )
        if self.overlapping_digits and self.hash not in ("wta", "densified_wta"):
            raise ConfigError(f"overlapping_digits is for the wta hashes, but hash is {self.hash}.")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Config:
        for key in settings:
            check_key(key)
        # Paths often hold commas, as "Pots, Pans & Woks" does.
        return cls(**{"label_separator": "|", **settings}) if _has_paths(settings) else cls(**settings)

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any]) -> Config:
        return cls(**settings)

    @property
    def label_text_file(self) -> str | None:
        return None if self.label_text in ("auto", "none") else self.label_text

    @property
    def saved_dtype(self) -> str:
        return self.weights_dtype if self.full_precision else "int8"

    @property
    def keeps_texts(self) -> bool:
        """Phrases and passages are found in them, and a pretrained encoder reads them."""
        return True

    def check_sizes(self, features: int, labels: int) -> None:
        """Those of the training data."""
        for key, given, found in (("features", self.features, features), ("labels", self.labels, labels)):
            if given not in (None, found):
                raise ConfigError(
                    f"the config gives {given} {key}, but {self.train or 'the training data'} has {found}. "
                    f"Check that they belong together, or set {key}={found}."
                )

    def settings(self) -> dict[str, Any]:
        """As JSON holds them, with those that only stored data sets. `from_stored` takes them back."""
        return json.loads(json.dumps(dataclasses.asdict(self)))


@dataclass(frozen=True, kw_only=True)
class Resolved(Config):
    """A config in which the data has decided every setting of the sparse network and its training."""

    single_label: bool
    hidden: tuple[int, ...]
    scale: float
    value_power: float
    dropout: float
    input_dropout: float
    mixed_precision: bool
    neighbours: int
    ranker_rows: int
    loss: str
    epochs: int
    batch_size: int
    learning_rate: float
    b1: float
    b2: float
    eps: float
    second_moment: str
    active_labels: int
    hard_negatives: int
    weigh_draws: bool
    tables: int
    bucket_capacity: int
    rebuild_rows: int
    reshuffle_rows: int
    valid_rows: int
    patience: int


_FIELDS = {field.name: field for field in dataclasses.fields(Config)}
KEYS = tuple(key for key in _FIELDS if key not in STORED_ONLY)
PREFIX_KEYS = ("query_prefix", "label_prefix")
# Keys whose value is text even when it looks like a number or a list.
TEXT_KEYS = frozenset(
    field.name for field in dataclasses.fields(Config) if field.type in ("str", "str | None")
)
PATH_KEYS = ("train", "test", "valid", "filter", "label_text", "init_from", "out")
# Keys that mean nothing to a run on arrays in memory.
FILE_KEYS = frozenset(
    [*PATH_KEYS, "test_each_epoch", "checkpoint_seconds", "tensorboard"]
    + [field.name for field in dataclasses.fields(ReadOptions)]
)
# Those of them that do mean something to texts and tables in memory.
FEATURE_KEYS = (*LIST_KEYS, "ngrams", "max_vocabulary", "subwords", "decimal")


def _has_paths(settings: Mapping[str, Any]) -> bool:
    return bool(separator := settings.get("path_separator")) and "|" not in str(separator)


def check_key(key: str, valid: Sequence[str] = KEYS) -> None:
    if key in ("threshold", "precision") and key not in valid:
        raise ConfigError(
            f"{key} is no config key here. To select labels, give predict or evaluate --{key} P."
        )
    if key not in valid:
        key = str(key)[:80]
        nearest = difflib.get_close_matches(key.lower(), valid, n=1, cutoff=0)[0]
        raise ConfigError(f"unknown config key {key!r}. The nearest valid one is {nearest!r}.")


def check_value(key: str, value: Any) -> Any:
    """`value` as `Config` holds it. It is checked alone, not against other keys."""
    check_key(key)
    if key == "threshold" and isinstance(value, float) and 0 < value < 1:
        raise ConfigError(
            f"threshold counts the LSH buckets that a label must be in, and cannot be {value}. To select "
            f"labels by their probability, give predict or evaluate --threshold {value}."
        )
    field = _FIELDS[key]
    if not field.metadata:
        return getattr(ReadOptions(**{key: value}), key)
    return None if value is None and field.default is None else _checked(key, value, **field.metadata)


def _checked(key: str, value: Any, kind: Any, least: float, most: float) -> Any:
    if isinstance(kind, tuple):
        if not isinstance(value, str) or value not in kind:
            raise ConfigError(f"{key} must be one of {', '.join(kind)}; got {value!r}.")
        return value
    if kind is list:
        value = value.tolist() if hasattr(value, "tolist") else value
        items = value if isinstance(value, list | tuple) else [value]
        if not items:
            raise ConfigError(f"{key} must have at least one width, as in [128].")
        return tuple(_checked(f"each width in {key}", item, int, least, most) for item in items)
    if kind == _LANGUAGES:
        tags = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(tag, str) and re.fullmatch(r"(?i)[a-z]{2,3}([-_]\w+)*", tag) for tag in tags):
            raise ConfigError(f'{key} must be codes of languages, as in ["de", "en"]; got {value!r}.')
        return tuple(distinct(map(language_of, tags)))
    if kind == _TEXT:
        if not isinstance(value, str):
            raise ConfigError(f'{key} must be text, such as "query: "; got {value!r}.')
        return value
    if kind is str:
        if not isinstance(value, str) or not value:
            raise ConfigError(f"{key} must be a path; got {value!r}.")
        return value
    if kind is bool:
        if type(value).__name__ != "bool":  # NumPy's too
            raise ConfigError(f"{key} must be true or false; got {value!r}.")
        return bool(value)
    number: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    number = int(number) if isinstance(number, numbers.Integral) else float(number)
    if not (abs(number) < 1e300 and least <= number <= most and (kind is float or number == int(number))):
        is_quoted = isinstance(value, str) and re.fullmatch(r"\d*\.?\d+(e-?\d+)?", value)
        remedy = " Write it without quotes." if is_quoted else ""
        raise ConfigError(f"{key} must be {_describe(kind, least, most)}; got {value!r}.{remedy}")
    if kind is float and key not in _HOST_KEYS:
        _check_float32(key, number, least, most)
    return kind(value)


def _check_float32(key: str, number: float, least: float, most: float) -> None:
    """Refuses a number that would be out of its range on a device, which also flushes tiny ones to 0."""
    if number > float(_FLOAT32.max):
        becomes, remedy = "infinity", "at most 3e38"
    elif least == _ABOVE_ZERO and number < float(_FLOAT32.tiny):
        becomes, remedy = "0", "at least 1.2e-38"
    elif most == _BELOW_ONE and np.float32(number) == 1:
        becomes, remedy = "1", "at most 0.9999999"
    else:
        return
    raise ConfigError(f"{key} is {number}, which training's float32 rounds to {becomes}. Set it to {remedy}.")


def _describe(kind: type, least: float, most: float) -> str:
    lower = "above 0" if least == _ABOVE_ZERO else f"of at least {least:,}"
    upper = "" if most == math.inf else " and below 1" if most == _BELOW_ONE else f" and at most {most:,}"
    return f"{'a whole number' if kind is int else 'a number'} {lower}{upper}"
