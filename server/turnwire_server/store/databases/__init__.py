"""The two SQL databases, behind one interface."""
