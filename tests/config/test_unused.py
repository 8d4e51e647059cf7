from pathlib import Path

import pytest

from jslide.config.files import parse_assignments, read_settings_file
from jslide.config.keys import Config
from jslide.config.unused import unused_keys


@pytest.mark.parametrize(
    ("assignments", "is_text", "unused"),
    [
        ("ngrams=2 header=false encoding=cp1252", False, "header ngrams"),
        ("ngrams=2 header=false", True, ""),
        ("sampler=full active_labels=64 hash=wta", True, "active_labels hash"),
        ("threshold=2 bin_size=4", True, "bin_size threshold"),
        ("threshold=2 bin_size=4 sampler=per_row hash=wta", True, ""),
        ("tables=0 digits=4", True, "digits"),
        ("head=dot scale=9 rehearse=false", True, "rehearse scale"),
        ("valid=a valid_rows=9 patience=2 epochs=5", True, "valid_rows"),
        ("patience=2 epochs=5", True, "patience"),
        ("threshold=1 bin_size=8", True, ""),
    ],
)
def test_a_key_that_does_not_apply_is_named(assignments, is_text, unused):
    given = parse_assignments(assignments.split())
    warnings = unused_keys(Config.from_settings(given), given, is_text)
    assert sorted(warnings) == unused.split()
    assert all(warning.startswith(f"{key} has no effect, since") for key, warning in warnings.items())


def test_a_key_that_was_not_given_is_not_named():
    assert not unused_keys(Config(head="dot", scale=9), ["head"], True)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").iterdir()), ids=lambda p: p.name
)
def test_a_shipped_config_has_none(path):
    given = read_settings_file(path)
    assert not unused_keys(Config.from_settings(given), given, False)
