"""Turns a user's JSON schema into a grammar, and validates what the grammar cannot enforce.

`normalize` rewrites any draft as one, and follows `references`. `merge` folds that into `shapes`, which have
no references or combinations left, and `prune` drops those that nothing can match. `reading` does these steps
in turn, and asks `overlap` about each `oneOf`. `value_grammar` and `string_grammar` write the shapes in Lark.
Whatever was passed over on the way is left to `validation`.

This module imports nothing, so that a grammar worker loads only what it uses.
"""
