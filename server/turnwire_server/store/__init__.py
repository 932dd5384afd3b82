"""The log, and the tables derived from it, on SQLite or PostgreSQL."""
