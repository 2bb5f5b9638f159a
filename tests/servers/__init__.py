"""Loopback servers for the remotes. Only `fixtures` needs pytest, so benchmarks can use the rest.

Each server is a context manager with `environment`, the variables that point a client at it, and
`new_url()`, an empty place on it.
"""
