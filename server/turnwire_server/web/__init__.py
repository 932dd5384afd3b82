"""The HTTP port: a second way in, over the same handlers as gRPC."""
