"""The tables that people and programs read across sessions: lists, usage, search, activity and the audit log."""
