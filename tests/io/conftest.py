"""The readers are tested through the data sets that they give, with the same fixtures."""

from tests.data.conftest import any_block_size, as_rows, as_text, cache_dir, write  # noqa: F401
