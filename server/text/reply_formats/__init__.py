"""Tool calling and reasoning: how a model marks them in its reply.

`reply_format` describes a model's markers as data, in `patterns`. `detection` works them out from its chat
template, and `known` has the formats that can be named. `reply_form` says what one reply may hold. `grammar`
and `argument_grammar` hold a reply to that, and `parser` and `call_parser` take it apart as it streams.
`parameters` reads a tool's schema for both, and `literals` reads and writes values that are not JSON.
"""
