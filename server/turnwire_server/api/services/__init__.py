"""The handlers of the protocol's services, and the streams that they serve."""
