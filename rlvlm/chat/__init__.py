"""Turns rows, observations, demonstrations and tool calls into ids, by the chat template."""
