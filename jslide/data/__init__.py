"""Files to CSR matrices to fixed-shape batches. Nothing here imports JAX."""
