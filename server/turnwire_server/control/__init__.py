"""The control plane: admits runs and commands, and decides which attempt is live and when to retry."""
