"""The commands: their arguments, the set-up of the process, and each one's body."""
