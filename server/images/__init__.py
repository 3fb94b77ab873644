"""From an image in a request to a span of its prompt.

`sources` gets a file from its URL, `decoding` gets the pixels from a file, and `reader` does both for a
request, within its limits. `spans` finds the images' places in the prompt, and `row_cache` keeps what the
vision tower has made of them.
"""
