"""Conversations: from messages to a prompt, and from a reply's text to content, reasoning and tool calls."""
