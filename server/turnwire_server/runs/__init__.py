"""The worker, which decides a run's next step from its folded state, and every kind of run."""
