"""The scorer: array functions of fixed capacities, which NumPy runs on a CPU and JAX on a GPU."""
