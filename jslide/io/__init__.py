"""Files and pipes: a reader for each format, writers, the cache, and safe writes. No JAX."""
