"""Runs stages on a Ray cluster.

A call goes from `executor` through `link` to `proxy`, and by Ray to a node's `actor`, which passes it to `worker`.
Methods of the proxy and the worker are called by name, in strings that no type checker follows.
"""
