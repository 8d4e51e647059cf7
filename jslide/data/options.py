"""Where pickles of release 0.1 look for this class."""

from jslide.io.options import ReadOptions

__all__ = ["ReadOptions"]
