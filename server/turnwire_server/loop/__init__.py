"""The worker: decides a run's next step from its folded state."""
