"""How many examples a property test tries: a fifth in `make test`, and all of them with FUZZ=1."""

import os

from hypothesis import settings

FUZZ = os.environ.get("FUZZ", "0") not in ("", "0")


def examples(count):
    """Returns Hypothesis settings that try the same examples in every run."""
    return settings(derandomize=True, database=None, deadline=None, max_examples=count if FUZZ else count // 5)
