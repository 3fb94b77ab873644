"""Runs a file of requests in OpenAI's batch format, with no network.

`lines` reads the requests and orders them, `runner` answers them through the server's own routes, and
`results` keeps the output file, from which a run that was killed goes on. `identity` tells whether it
goes on with the same models.
"""
