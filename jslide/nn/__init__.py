"""Flax encoders, the sampled head and its losses."""
