"""What an operator sees of a server: log lines, metrics, and the spans that follow from a commit."""
