"""The regexes of a schema's `pattern` and `format`, as trees."""
