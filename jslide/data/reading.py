"""The options under which one source is read: those given now, over those that a model remembers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jslide.data.schema import Schema
from jslide.errors import ConfigError
from jslide.io.labels import BRACKETED_NAME
from jslide.io.options import COLUMN_KEYS, FIELD_KEYS, Reading, ReadOptions, read_settings


def for_training(options: ReadOptions, grow: Schema | None) -> Reading:
    reading = _merged(options, grow)
    if not (grow and grow.featurizer):
        return reading
    for encoder in grow.featurizer.encoders:
        if reading.fields.get(encoder.column, encoder.kind) != encoder.kind:
            raise ConfigError(
                f"the model has {encoder.column!r} in {FIELD_KEYS[encoder.kind]}. Keep it there."
            )
    # Shorter runs of words would leave the old ones unreachable.
    return replace(reading, ngrams=max(reading.ngrams, grow.featurizer.ngrams))


def for_model(options: ReadOptions | None, schema: Schema) -> Reading:
    reading = _merged(options, schema)
    if not schema.featurizer:
        return reading
    for column, kind in reading.fields.items():
        if schema.options.fields.get(column) != kind:
            trained = list(getattr(schema.options, FIELD_KEYS[kind]))
            raise ConfigError(f"{FIELD_KEYS[kind]} has {column!r}, but the model was trained with {trained}.")
    return replace(reading, ngrams=schema.featurizer.ngrams)


def with_known_labels(reading: Reading, names: Sequence[str]) -> Reading:
    """A known label such as [misc] or "Pots, Pans" must be found in a file as it is."""
    if reading.keep_brackets is None and any(
        BRACKETED_NAME.fullmatch(name) and "://" not in name for name in names if name[:1] in "[{<"
    ):
        reading = replace(reading, keep_brackets=True)
    separator = reading.label_separator.strip()
    return replace(reading, whole_labels=tuple(name for name in names if separator and separator in name))


def _merged(options: ReadOptions | None, schema: Schema | None) -> Reading:
    """`options`, with the model's rules for words, and its columns where none are named."""
    if isinstance(options, Reading):
        return options
    settings = read_settings(options) if options else {}
    keeps_texts = bool(options and options.keeps_texts)
    given = {key: value for key, value in settings.items() if value or key not in (*COLUMN_KEYS, "decimal")}
    if schema and schema.featurizer:
        given = {key: value for key, value in given.items() if key not in ("word_rule", "subwords")}
    return schema.reading(given) if schema else Reading(**given, keeps_texts=keeps_texts)
