"""The eval harness, a client of the service."""
