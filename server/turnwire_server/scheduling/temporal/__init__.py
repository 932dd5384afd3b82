"""Scheduling by Temporal. Its SDK is an optional extra, so only `settings` is imported until a config asks for it."""
