"""Where jslide keeps what it can make again."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    """$JSLIDE_CACHE_DIR, else $XDG_CACHE_HOME/jslide, else ~/.cache/jslide. It may not exist yet."""
    if chosen := os.environ.get("JSLIDE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jslide")
