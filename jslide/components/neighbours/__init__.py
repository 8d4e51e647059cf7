"""The training rows themselves, for a model that is asked to keep them. They stay on the host."""
