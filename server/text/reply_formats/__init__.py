"""Tool calling and reasoning: how a model marks them in its reply.

`tool_syntax` lists the tool-call formats. `reply_form` says what one reply may hold, and writes the grammar
that enforces it. `parser` is the streaming reasoning parser and tool-call parser. `tools_as_text` is the
fallback for a chat template that does not support tools.
"""
