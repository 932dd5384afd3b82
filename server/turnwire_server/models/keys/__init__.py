"""A provider's keys and cloud credentials, and how fast each may be used."""
