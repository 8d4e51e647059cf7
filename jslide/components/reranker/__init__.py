"""The small networks that turn a shortlist's signals into calibrated probabilities."""
