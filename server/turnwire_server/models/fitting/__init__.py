"""Makes a request into one that its model takes."""
