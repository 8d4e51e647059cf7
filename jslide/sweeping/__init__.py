"""The parts of the sweep command: the grid, its processes and its table."""
