"""Lets pickles of earlier releases open. They name classes by modules that have since moved or gone.

Importing jslide imports this file, so it imports nothing heavy itself.
"""

from __future__ import annotations

import pkgutil
import sys
import types
from typing import Any

_HERE, _FORMAT_2 = __name__, "jslide.storage.migrations.format_2"
_MOVED = {
    "jslide.optim": {name: f"jslide.nn.row_adam:{name}" for name in ("RowAdam", "RowAdamState")},
    "jslide.data.options": {"ReadOptions": "jslide.io.options:ReadOptions"},
    "jslide.nn.architecture": {"Architecture": "types:SimpleNamespace"},
    "jslide.inference": {},
    "jslide.inference.model": {"Model": f"{_HERE}:_Model"},
    "jslide.saved": {},
    "jslide.saved.parts": {"Part": f"{_FORMAT_2}:Part", "Saved": f"{_HERE}:_Saved"},
    "jslide.saved.packed": {name: f"{_FORMAT_2}:{name}" for name in ("ByteTable", "Deflated")},
}


class _Module(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        return pkgutil.resolve_name(_MOVED[self.__name__][name])


class _Saved:
    def __new__(cls, *fields: Any) -> Any:
        return pkgutil.resolve_name(f"{_FORMAT_2}:to_saved")(*fields)


class _Model:
    def __new__(cls, *arguments: Any) -> Any:
        """Release 0.1 passed all of a model. Release 0.2 passed nothing, and set a `_Saved` as state."""
        model = object.__new__(pkgutil.resolve_name("jslide:Model"))
        if arguments:
            architecture, weights, schema, counts, training_rows, settings, *extras = arguments
            arrays = {**weights, "label_counts": counts, **((extras and extras[0]) or {})}
            to_parts = pkgutil.resolve_name("jslide.storage.migrations.format_1:to_parts")
            model.__setstate__(_Saved(to_parts(vars(architecture), arrays, training_rows), schema, settings))
        return model


def register() -> None:
    for name in _MOVED:
        module = sys.modules[name] = _Module(name)
        module.__path__ = []
