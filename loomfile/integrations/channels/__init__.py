"""Lark, Slack and webhooks. They know the engine only through the journal."""
