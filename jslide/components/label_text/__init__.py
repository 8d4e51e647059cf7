"""The words that a row shares with each label's text."""
