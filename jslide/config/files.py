"""Settings as text: config files and `--set key=value`."""

from __future__ import annotations

import itertools
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jslide.config import gslide
from jslide.config.keys import PATH_KEYS, TEXT_KEYS, Config, check_key, check_value
from jslide.errors import ConfigError
from jslide.io.options import LIST_KEYS, STORED_ONLY

# The first line of a run's config.toml, which tells it from a user's own file.
RUN_MARK = "# Written by jslide: every setting of the run in this folder.\n"

_MAX_BYTES = 1 << 20
_UNSET = ("auto", "none", "null")  # for a key whose default is derived
_NAMING_KEYS = (*PATH_KEYS, "label_column", "id_column")
# tomllib's time and memory grow with the square of the parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*){100}""")
_LIKELY_BACKSLASH = re.compile("[\b\f\n\r\t]")
# Those, and the bytes of a file name that are not UTF-8, which TOML's strings cannot hold.
_ODD_IN_PATH = re.compile("([\b\f\n\r\t\udc80-\udcff])")


def read_settings_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A TOML or JSON file of config keys, or a G-SLIDE JSON file, as config keys."""
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config ({error.strerror}). Check the path.") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path} is too large for a config. Give data files with --train.")
    try:
        text = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
        if not text.strip():
            raise ConfigError("the config is empty. Write it again, or leave --config out.")
        if text.lstrip().startswith(("{", "/")) or Path(path).suffix.lower() == ".json":
            settings = json.loads(gslide.strip_comments(text), object_pairs_hook=_distinct)
        elif _DEEP_KEY.search(text):
            raise ConfigError("a config has no dotted keys. Write each as key = value.")
        else:
            settings = tomllib.loads(text)
        if not isinstance(settings, dict):
            raise ConfigError("a config must map keys to values.")
        settings = gslide.translate(settings) if gslide.is_gslide(settings) else settings
        if text.startswith(RUN_MARK):  # a resumed run takes these from its checkpoint
            settings = {key: value for key, value in settings.items() if key not in STORED_ONLY}
        for key, value in settings.items():
            if isinstance(value, dict):
                raise ConfigError(f"a config has no sections. Remove [{key}], and keep the keys under it.")
            if key in PATH_KEYS and isinstance(value, list):
                settings[key] = _joined_path(value)
            check_value(key, settings[key])
            if key in PATH_KEYS and isinstance(value, str) and _LIKELY_BACKSLASH.search(value):
                raise ConfigError(f"{key} reads as {value!r}. Double a path's backslashes, or use /.")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the config as UTF-8.") from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path}: {error}{_culprit(error, text)}. {_remedy(error)}") from None
    except RecursionError:
        raise ConfigError(f"{path}: its brackets are nested too deeply. Is it a config?") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    return settings


def opening_comment(path: str) -> str:
    """The # lines that a config starts with, which may say where its data comes from."""
    if not os.path.isfile(path):  # a pipe has been read already
        return ""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = itertools.takewhile(lambda line: line.startswith("#"), file)
        return "\n".join(" " + line[1:].rstrip() for line in lines)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` pairs. Values are TOML, but text needs no quotes."""
    return {key: parse_value(key, text) for key, text in map(split_assignment, assignments)}


def split_assignment(assignment: str) -> tuple[str, str]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise ConfigError(f"a setting is written key=value, as in epochs=3; got {assignment!r}.")
    check_key(key := key.strip())
    return key, text


def parse_value(key: str, text: str) -> Any:
    word = text.strip().lower()
    # For a path or a column, these words could be its name.
    if word in _UNSET and getattr(Config, key) is None and key not in _NAMING_KEYS:
        return None
    is_list = key in (*LIST_KEYS, "languages") or (
        key == "label_column" and text[:1] == "[" and text[-1] == "]"
    )
    if key in TEXT_KEYS or (key == "label_column" and not is_list):
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
        return text[1:-1] if quoted else text
    if is_list and not re.match(r"""\s*\[\s*["']""", text):
        return [name.strip() for name in text.strip().strip("[]").split(",") if name.strip()]
    if key == "hidden" and re.fullmatch(r"\d[\d, ]*", word):
        text = f"[{text}]"
    try:
        (value,) = tomllib.loads(f"value = {word if word in ('true', 'false') else text}").values()
        return value
    except (ValueError, RecursionError):
        try:
            return float(text)  # such as .5, which TOML refuses
        except ValueError:
            return text  # `Config` says what was expected


def as_toml(settings: Mapping[str, Any]) -> str:
    """Text that `read_settings_file` takes back. Keys set to None are left out."""
    lines = (
        f"{key} = {json.dumps(_path_parts(value) if key in PATH_KEYS else value, ensure_ascii=False)}\n"
        for key, value in settings.items()
        if value is not None and key not in STORED_ONLY
    )
    return "".join(lines).replace("\x7f", "\\u007f")


def _path_parts(path: str) -> str | list[str | int]:
    """A path with odd bytes as a list that has them as numbers, such as ["caf", 233, ".csv"]."""
    parts = _ODD_IN_PATH.split(path)
    return [ord(part) & 0xFF if i % 2 else part for i, part in enumerate(parts)] if parts[1:] else path


def _joined_path(parts: list[Any]) -> str | list[Any]:
    """Undoes `_path_parts`. Any other list stays, to be refused."""
    if set(map(type, parts)) != {str, int}:
        return parts
    return "".join(part if isinstance(part, str) else os.fsdecode(bytes([part])) for part in parts)


def _culprit(error: Exception, text: str) -> str:
    """The line in error, in which `repr` shows characters such as a no-break space."""
    found = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1].strip(" \t") if found else ""
    return f", in {line[:80]!r}" if line else ""


def _remedy(error: Exception) -> str:
    if "escape" in str(error).lower() or "hex value" in str(error):
        return "Double a path's backslashes, or use /."
    if isinstance(error, json.JSONDecodeError):
        return 'JSON needs "straight quotes" round keys and text, and no comma after the last item.'
    return 'Write each key once, as key = value, with "straight quotes" round text and a point in decimals.'


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ConfigError(f"the key {repeated[0]!r} is given twice. Keep one.")
    return dict(pairs)
