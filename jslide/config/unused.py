"""Keys that were given, but do nothing under the other settings."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from jslide.config.keys import PREFIX_KEYS, Config
from jslide.io.options import COLUMN_KEYS

_HASH_KEYS = (
    "hash",
    "digits",
    "bin_size",
    "overlapping_digits",
    "bucket_capacity",
    "rebuild_rows",
    "reshuffle_rows",
)
_LABEL_CELL_KEYS = ("label_separator", "multi_hot", "keep_brackets")
_TUNING_KEYS = ("mining", "encoder_epochs", "encoder_batch_size", "encoder_learning_rate")
_TEXT_KEYS = (
    *COLUMN_KEYS,
    *_LABEL_CELL_KEYS,
    "header",
    "delimiter",
    "ngrams",
    "max_vocabulary",
    "decimal",
    "min_word_rows",
    "subwords",
    "lead_weight",
    "languages",
)


def unused_keys(config: Config, given: Collection[str], is_text: bool) -> dict[str, str]:
    """A warning for each of the `given` keys that does not apply. A key at its default needs none.

    `is_text` says that the training data is texts or a table, and not numbered features.
    """
    warnings: dict[str, str] = {}
    for keys, reason in _idle_keys(config, is_text):
        for key in keys:
            if key in given and getattr(config, key) != getattr(Config, key):
                warnings.setdefault(key, f"{key} has no effect, since {reason}.")
    return warnings


def _idle_keys(config: Config, is_text: bool) -> Iterator[tuple[tuple[str, ...], str]]:
    if not is_text:
        yield _TEXT_KEYS, "the data has numbered features"
    if config.sampler == "full":
        yield ("active_labels", "tables", *_HASH_KEYS), "sampler is full, which scores every label"
    if config.sampler != "per_row":
        yield (
            ("threshold", "min_active_labels"),
            f"it is for sampler=per_row, and sampler is {config.sampler}",
        )
    if config.sampler != "shared":
        yield ("hard_negatives",), f"it is for sampler=shared, and sampler is {config.sampler}"
    if config.tables == 0:
        yield _HASH_KEYS, "tables is 0"
    if config.hash == "simhash":
        yield ("bin_size",), "hash is simhash, whose digits are bits"
    if config.head == "dot":
        yield ("scale",), "head is dot"
    if not config.init_from:
        yield ("rehearse", "append"), "there is no init_from"
    if not config.encoder:
        yield ("finetune", "max_tokens", *PREFIX_KEYS, *_TUNING_KEYS), "there is no encoder"
    elif not (config.finetune and config.train):
        yield _TUNING_KEYS, "the encoder is not fine-tuned"
    if not config.ranker:
        yield ("ranker_rows",), "ranker is false"
    if config.valid:
        yield ("valid_rows",), "valid names a file"
    elif config.patience and (config.valid_rows == 0 or (config.epochs and config.valid_rows is None)):
        yield ("patience",), "no rows are held out; set valid_rows or valid"
