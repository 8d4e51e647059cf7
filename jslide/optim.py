"""Where pickles of release 0.1 look for these classes."""

from jslide.nn.row_adam import RowAdam, RowAdamState

__all__ = ["RowAdam", "RowAdamState"]
