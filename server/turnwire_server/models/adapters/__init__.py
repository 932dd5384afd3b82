"""Each provider API's JSON: writing a request, and parsing the streamed reply."""
