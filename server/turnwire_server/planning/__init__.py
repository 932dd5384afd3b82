"""Turns a request into a `Plan`: all that a run needs from the config and from outside."""
