"""The model folder, its versions and their migrations. No JAX."""
