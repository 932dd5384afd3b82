"""Sessions as this process has them open: the one way to change each, and the feeds that its readers follow."""
