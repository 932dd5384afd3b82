"""Tools: their schemas, gates and hooks, and the sources that execute their calls."""
