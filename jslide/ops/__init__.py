"""One function an op, each with an XLA version that defines the result and a Pallas kernel."""
