"""Tools from MCP servers, over stdio and streamable HTTP."""
