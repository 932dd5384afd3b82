"""Sends a tenant's activity to the addresses in the config, as signed HTTP requests."""
