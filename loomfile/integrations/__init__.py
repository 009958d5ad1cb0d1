"""Other systems that loom works with: Ray, Cursor's cloud, chats, the web page, MCP and GitHub."""
