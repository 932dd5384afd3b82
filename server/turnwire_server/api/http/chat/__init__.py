"""The chat endpoints. The AI SDK and AG-UI share everything but the JSON that they read and write.

A request becomes a `ChatRequest`, `Chat` acts on it through the API, and `ReplyTranslator` turns the run's events
into calls of the protocol's `EventWriter`.
"""
