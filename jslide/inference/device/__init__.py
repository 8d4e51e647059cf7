"""Prediction in JAX, with the modules that were trained."""
