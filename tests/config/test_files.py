import os

import pytest

from jslide.config.files import RUN_MARK, as_toml, parse_assignments, read_settings_file
from jslide.config.keys import Config
from jslide.errors import ConfigError

TOML = '# A note\nepochs = 3\nhidden = [8, 4]\ntrain = "thé.txt"\n'
JSON = '// A note\n{"epochs": 3,\n"hidden": [8, 4], "train": "thé.txt"}\n'


@pytest.mark.parametrize("text", [TOML, JSON])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_reads_the_same_however_it_was_saved(text, encoding, newline, tmp_path):
    (path := tmp_path / "config.txt").write_text(text, encoding, newline=newline)
    assert read_settings_file(path) == {"epochs": 3, "hidden": [8, 4], "train": "thé.txt"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot read the config"),
        (b"epochs = 3\nepoch = 4\n", "'epoch'.*'epochs'"),
        (b"[training]\nepochs = 3\n", r"Remove \[training\]"),
        (b"epochs = 3\nloss = softmax\n", "line 2.*quotes"),
        (b'epochs = 3\ntrain = "th\xe9"\n', "line 2.*UTF-8"),
        (b'{"epochs": 3, "epochs": 4}', "'epochs' is given twice"),
        (b"epochs = 3\nepochs = 4\n", "line 2.*once"),
        (b'{"epochs": 3,\n}', "line .*comma"),
        (b"epochs: 3\n", "line 1.*key = value"),
        (b'train = "C:\\data\\a.txt"', "backslashes"),
        (b'train = "data\\train.txt"', r"backslashes"),
        (b'{"out": "runs\\new"}', r"backslashes"),
        (b"epochs =\xc2\xa03\n", r"line 1.*epochs =\\xa03"),
        (b'epochs = "3"', "without quotes"),
        (b"\n", "empty"),
        (b"epochs = 0", "epochs must be"),
        (b"hidden = " + b"[" * 5000, "nested"),
        (b"epochs = " + b"9" * 5000, "digits"),
        (b" " * (1 << 21), "too large"),
        (b"{%s}" % b",".join(b'"k%d":1' % i for i in range(80_000)), "unknown config key 'k0'"),
        (b"k." * 80_000 + b"k = 1", "no dotted keys"),
        (b"{" + b"/* " * 300_000, "JSON needs"),
        (b"{" + b'\\"' * 400_000, "JSON needs"),
        (b'train = ["a.txt", "b.txt"]', "train must be a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_refused_with_its_path(content, expected, tmp_path):
    path = tmp_path / "run.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=f"run.toml.*{expected}"):
        read_settings_file(path)


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("epochs=3", 3),
        (" epochs = 1_000", 1000),
        ("epochs=auto", None),
        ("hidden=[128]", (128,)),
        ("hidden=128,64", (128, 64)),
        ("dropout=.5", 0.5),
        ("learning_rate=1e-3", 0.001),
        ("normalize=False", False),
        ("loss=softmax", "softmax"),
        ("second_moment=auto", None),
        ("backend=auto", "auto"),
        ("out=2024", "2024"),
        ("out=runs/a=b", "runs/a=b"),
        ("label_column='007'", "007"),
        ("label_separator=", ""),
        ("label_separator= ", " "),
        ("label_column=2", "2"),
        ('label_column=["a", "b"]', ("a", "b")),
        ("label_column=[a,b]", ("a", "b")),
        ("label_column='[a]'", "[a]"),
        ("text_columns=[1]", ("1",)),
        ("numeric_columns=size", ("size",)),
        ("multi_hot=auto", None),
        ("text_columns=title,body", ("title", "body")),
        ('text_columns=["a, b"]', ("a, b",)),
    ],
)
def test_an_assignment_needs_no_quotes(assignment, value):
    settings = parse_assignments([assignment])
    assert getattr(Config.from_settings(settings), *settings) == value


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("epochs", "key=value"),
        ("epoch=3", "'epochs'"),
        ("dropout=0,5", "got '0,5'"),
        ("epochs=1\nseed=2", "epochs"),
    ],
)
def test_a_bad_assignment_is_refused(assignment, expected):
    with pytest.raises(ConfigError, match=expected):
        Config.from_settings(parse_assignments([assignment]))


@pytest.mark.parametrize("name", ['C:\\"thé"\U0001f375\x7f', os.fsdecode(b"caf\xe9.csv"), "a\tb"], ids=ascii)
def test_written_settings_read_back(name, tmp_path):
    config = Config(train=name, delimiter="tab", text_columns=("a\n",), hidden=(8,), eps=1e-8)
    (path := tmp_path / "config.toml").write_text(as_toml(config.settings()), "utf-8")
    assert Config.from_settings(read_settings_file(path)) == config


def test_word_rule_is_no_key_but_a_stored_config_that_has_it_is_read(tmp_path):
    (path := tmp_path / "config.toml").write_text(RUN_MARK + "epochs = 3\nword_rule = 2")
    assert read_settings_file(path) == {"epochs": 3}
    path.write_text("word_rule = 2")
    with pytest.raises(ConfigError, match="unknown config key"):
        read_settings_file(path)
