"""The ledger of effects, which spans sessions. A row holds ids and a state: content stays in the log."""
