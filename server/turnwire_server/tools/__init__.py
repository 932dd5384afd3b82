"""The one path of a call, its gates, and the sources that execute it."""
