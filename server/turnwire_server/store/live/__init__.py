"""Events and previews on their way to live readers, on this server and between replicas."""
