"""A step's tool calls: their order, the checks that each passes, and their execution."""
