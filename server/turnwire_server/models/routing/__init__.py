"""Finds the model that a name stands for, and the next to try when one fails."""
