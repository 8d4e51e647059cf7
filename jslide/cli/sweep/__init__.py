"""The sweep command: its grid, its processes and its table."""
