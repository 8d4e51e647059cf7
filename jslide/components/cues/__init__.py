"""What two or more training rows agree on: terms that point to labels, and labels that go together."""
