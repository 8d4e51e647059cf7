"""The labels that the parts of a long text point to."""
