"""The labels' titles and synonyms, found in a text as whole phrases."""
