"""The HTTP port: the Connect protocol, the chat endpoints and the console, over the same handlers as gRPC."""
