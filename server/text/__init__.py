"""From messages to a prompt, and from tokens to text."""
