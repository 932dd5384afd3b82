"""Validates starts and commands, plans their runs, and appends them to the log."""
