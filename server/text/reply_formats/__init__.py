"""How a model marks reasoning, content and tool calls: the syntax, its grammar and its parser."""
