"""Pallas kernels. Triton is imported here alone, and only when a kernel is first traced."""
