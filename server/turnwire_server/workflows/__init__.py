"""The other kind of worker, whose steps come from a file."""
