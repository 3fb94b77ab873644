"""From a chat to a prompt.

`template` renders Jinja in a `sandbox`. `capabilities` finds what a template can do, by rendering probes.
`turns` and `tools_as_text` rewrite what it cannot, and `chat_format` puts those together.
"""
