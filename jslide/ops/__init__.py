"""One function an op. Its XLA version defines the result, and `dispatch` names its kernels."""
