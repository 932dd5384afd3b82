"""Runs a candidate on stored runs' input, with the real worker and gates, on a scratch store and recorded results."""
