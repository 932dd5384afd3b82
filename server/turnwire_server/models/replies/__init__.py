"""Reads what a model's own markup has left in its reply."""
