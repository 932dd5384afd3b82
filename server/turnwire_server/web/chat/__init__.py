"""The chat endpoints. The AI SDK and AG-UI are two spellings of one translation.

A request becomes a `ChatRequest`, `Chat` acts on it through the API, and `ReplyTranslator` turns the run's events
into calls of a `Spelling`.
"""
