"""`loom mcp`: loom's commands as tools for an agent. Only `server` imports the SDK, which is an extra."""
