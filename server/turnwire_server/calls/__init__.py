"""A step's tool calls: how each is checked, sent and recorded, and in what order."""
