"""A trained model, and what it predicts."""
