"""The commands' argument parser, which answers a flag that they lack with what to write instead."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Collection
from typing import Any

from jslide.config.files import parse_value
from jslide.config.keys import check_value
from jslide.errors import ConfigError

_SELECTION_FLAGS = ("--threshold", "--precision", "--top-k")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, keys: Collection[str] = ()) -> None:
        """`keys` are those that its --set takes."""
        super().__init__(prog=f"jslide {command}", description=description)
        self._keys = keys

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = self.parse_known_args(args, namespace)
        for word, following in zip(unknown, [*unknown[1:], "-"], strict=False):
            flag, _, value = word.partition("=")
            value = value or ("" if following.startswith("-") else following)
            key = flag.lstrip("-").replace("-", "_")
            if flag in _SELECTION_FLAGS:
                self.error(f"there is no flag {flag}. Give it to predict or evaluate, which select labels.")
            if flag.startswith("-") and key in self._keys and _suits(key, value):
                setting = shlex.quote(f"{key}={value or 'VALUE'}")
                self.error(f"there is no flag {flag}. It is a config key: use --set {setting}")
            if flag in ("-o", "--out", "--output") and not hasattr(arguments, "out"):
                path = shlex.quote(value or "FILE")
                remedy = f"Use --output {path}" if hasattr(arguments, "output") else f"End with > {path}"
                self.error(f"there is no flag {flag}. {remedy}")
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return arguments


def _suits(key: str, value: str) -> bool:
    """`--labels tags.csv` does not mean the key `labels`, which is a count."""
    try:
        return not value or check_value(key, parse_value(key, value)) is not None
    except ConfigError:
        return False
