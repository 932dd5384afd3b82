"""Admits what changes a session: a start, input, a decision, a result, a fork or a retry."""
