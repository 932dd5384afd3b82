"""The Turnwire server. docs/architecture.md is the map."""
