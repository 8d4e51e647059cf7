"""Data sets: from what the readers give to numbered features and labels. No JAX."""
