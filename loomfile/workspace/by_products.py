"""Ignored files that tools make for themselves, and that are no part of anyone's work."""

import re

_CACHES = (
    r"__pycache__|[^/]*_cache|[^/]*\.cache|\.[^/]*-cache|\.idea|\.vscode|\.hypothesis|[^/]*\.egg-info"
    r"|\.tox|\.nox|\.gradle|\.turbo|\.nyc_output|htmlcov"
)
_DEPENDENCIES = r"node_modules|\.venv|venv|site-packages|\.yarn|\.pnpm-store|\.bundle|\.terraform"
_FILES = r"[^/]*\.(py[co]|sw[op]|tsbuildinfo)|\.coverage(\.[^/]*)?|\.DS_Store|\.eslintcache"
_CACHE = re.compile(rf"(^|/)(({_CACHES})/|({_FILES})$)")
_DEPENDENCY = re.compile(rf"(^|/)({_DEPENDENCIES})/")


def is_cache(path: str) -> bool:
    """A folder's path ends in `/`."""
    return bool(_CACHE.search(path))


def is_by_product(path: str) -> bool:
    """Whether it is a cache, or an installed dependency."""
    return is_cache(path) or bool(_DEPENDENCY.search(path))
