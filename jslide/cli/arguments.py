"""The commands' argument parser, which answers a flag that they lack with what to write instead."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Collection
from typing import Any


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, keys: Collection[str]) -> None:
        """`keys` are those that its --set takes."""
        super().__init__(prog=f"python -m jslide.{command}", description=description)
        self._keys = keys

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = self.parse_known_args(args, namespace)
        for word, following in zip(unknown, [*unknown[1:], "-"], strict=False):
            flag, _, value = word.partition("=")
            value = value or ("" if following.startswith("-") else following)
            key = flag.lstrip("-").replace("-", "_")
            if flag.startswith("-") and key in self._keys:
                setting = shlex.quote(f"{key}={value or 'VALUE'}")
                self.error(f"there is no flag {flag}. It is a config key: use --set {setting}")
            if flag in ("-o", "--out", "--output") and not hasattr(arguments, "out"):
                path = shlex.quote(value or "FILE")
                self.error(f"there is no flag {flag}. Results go to standard output: end with > {path}")
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return arguments
