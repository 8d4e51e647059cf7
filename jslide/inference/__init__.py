"""The saved model, top-k prediction and metrics."""
