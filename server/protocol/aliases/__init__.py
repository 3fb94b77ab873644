"""Other servers' spellings of request fields, which are rewritten as Octavo's before a body is validated."""
