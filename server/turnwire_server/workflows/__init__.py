"""Workflows: runs whose steps come from a file, with their triggers and expressions."""
