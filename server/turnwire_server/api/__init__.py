"""The API: one entry to every RPC, and the two ports that lead to it."""
