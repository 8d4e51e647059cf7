"""The sparse network: an embedding bag, any dense layers, and a vector for each label."""
