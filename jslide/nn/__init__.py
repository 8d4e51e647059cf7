"""Flax modules: encoders, the sampled head, and tables with a row optimizer."""
