"""Model providers: wire adapters, key pools, fallback, leak detection and prices."""
