"""Tools from MCP servers, over stdio, streamable HTTP and SSE."""
