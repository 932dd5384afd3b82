"""Decides when a run gets a worker: attempts, retries and dead letters, locally or through Temporal."""
