"""Anthropic's Messages API: its bodies, its replies and its errors."""
