"""The changes that workers and callers' commands make to a session. Each is a function of a `Transaction`."""
