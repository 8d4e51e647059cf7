"""Config keys, config files, and G-SLIDE's JSON. No JAX."""

from jslide.config.keys import KEYS, Config, Resolved

__all__ = ["KEYS", "Config", "Resolved"]
