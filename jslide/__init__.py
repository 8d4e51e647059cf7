"""Classifiers over huge label sets, trained with an LSH-sampled softmax.

__init__.pyi lists the public names. Each is imported at its first use, so importing jslide starts no JAX.
"""

import ast
import importlib
import pathlib

from jslide.storage.migrations import pickles as _pickles

__version__ = "0.3.0"

_MODULE_OF = {
    alias.name: statement.module
    for statement in ast.parse(pathlib.Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_MODULE_OF)
_pickles.register()


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'jslide' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
