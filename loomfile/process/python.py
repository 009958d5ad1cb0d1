"""Starts loom's own code in another Python, which neither the project nor PYTHONPATH can give other modules."""

import os
import sys
from pathlib import Path


def isolated_arguments(code: str) -> list[str]:
    """Returns the arguments that make Python run `code` in isolated mode, with loom and its dependencies importable.

    This process's paths go last in `sys.path`, so they shadow nothing. They find an installation that -I hides,
    such as one made by `pip install --user`.
    """
    above_package = str(Path(__file__).parents[2])
    paths = [above_package, *filter(os.path.isabs, sys.path)]
    return ["-I", "-c", f"import sys; sys.path += {paths!a}; {code}"]
