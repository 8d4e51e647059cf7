"""Where pickles of release 0.1 look for this class."""

from jslide.saved.format_1 import Architecture

__all__ = ["Architecture"]
