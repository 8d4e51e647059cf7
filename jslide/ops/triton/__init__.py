"""Pallas kernels for Triton, which is imported here alone, and only when a kernel is first traced."""
