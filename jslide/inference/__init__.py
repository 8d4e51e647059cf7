"""The model: search, the vote and metrics. Only its `device` back end imports JAX."""
