"""All that turns what earlier releases stored into today's form: models, checkpoints and pickles."""
