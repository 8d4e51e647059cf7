"""The training loop, for any encoder and head."""
