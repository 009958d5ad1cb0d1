"""Stages on a Ray cluster. A call goes from `site` through `link` to `proxy`, and by Ray to a node's `worker`."""
