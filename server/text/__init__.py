"""Text on both sides of the model.

On the way in, `templating` turns a `chat` into a prompt, and `infill` builds fill-in-the-middle prompts. On
the way out, each token goes through the `detokenizer`, the reasoning and tool-call parser in
`reply_formats`, and the search for stop strings in `stops`.
"""
