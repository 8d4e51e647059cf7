"""Prediction in NumPy, straight from a sparse network's saved arrays."""
