"""A session's state as a pure fold over its log, and the changes that may be made to it. No I/O, no clock."""
