"""The config's `redact`: what it finds in a text, and what is kept in its place."""
