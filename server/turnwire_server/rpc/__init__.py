"""The gRPC surface: servicers, credentials and status codes."""
