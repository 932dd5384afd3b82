"""The conformance kit: it shows that an SDK in any language keeps the protocol's rules when things break."""
