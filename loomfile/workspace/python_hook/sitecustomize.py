"""Python imports this at start-up in every stage, so that tests test the worktree.

An editable install points into the user's checkout, by an entry in sys.path, by an import hook with a table
of paths, or by a stub that names one. Each is pointed at the worktree instead. It has to run on any Python 3.
"""

import os
import sys
from types import CodeType

SELF_REPLACING = ("import_from_path", "__name__")  # the last names that such a stub uses


def _remap(path: str, checkout: str, worktree: str) -> str:
    real = os.path.realpath(path)
    if not os.path.isabs(path) or not (real + os.sep).startswith(checkout + os.sep):
        return path
    if (real + os.sep).startswith(worktree + os.sep) or "site-packages" in real[len(checkout) :]:
        return path
    environments = {os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)} - {checkout}
    if any((real + os.sep).startswith(prefix + os.sep) for prefix in environments if prefix.startswith(checkout)):
        return path  # a virtual environment inside the checkout
    moved = worktree + real[len(checkout) :]
    if os.path.exists(moved) or os.path.exists(moved + ".py") or not _is_ignored(real, checkout):
        return moved  # what a stage has deleted must not be found in the checkout instead
    return path


def _is_ignored(path: str, checkout: str) -> bool:
    """Whether git ignores the path, as it does a build's output, which is in no worktree."""
    import subprocess

    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        return not subprocess.call(
            ["git", "-C", checkout, "check-ignore", "-q", path], env=env, stderr=subprocess.DEVNULL
        )
    except OSError:
        return False


def _remap_installs(checkout: str, worktree: str) -> None:
    sys.path[:] = [_remap(path, checkout, worktree) for path in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools
            tables = [getattr(module, "MAPPING", {})]
            for paths in getattr(module, "NAMESPACES", {}).values():
                paths[:] = [_remap(path, checkout, worktree) for path in paths]
        elif name == "editables.redirector":  # hatch and pdm
            tables = [module.RedirectingFinder._redirections]
        else:
            continue
        for table in tables:
            table.update({key: _remap(path, checkout, worktree) for key, path in table.items()})


def _remap_stubs(checkout: str, worktree: str) -> None:
    """Points stub modules at the worktree.

    `editables` can also install a module that only sets `__path__`, or that replaces itself with another file.
    """
    from importlib.machinery import SourceFileLoader

    get_code = SourceFileLoader.get_code

    def remapped(self: SourceFileLoader, fullname: str) -> "CodeType | None":
        code = get_code(self, fullname)
        if code is None or not (code.co_names == ("__path__",) or code.co_names[-2:] == SELF_REPLACING):
            return code
        values = tuple(_remap(one, checkout, worktree) if isinstance(one, str) else one for one in code.co_consts)
        return code if values == code.co_consts else code.replace(co_consts=values)

    SourceFileLoader.get_code = remapped  # type: ignore[method-assign, assignment]


def _run_hidden_sitecustomize() -> None:
    """Runs the environment's own `sitecustomize`, if it has one, since this module shadows it."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [p for p in sys.path if not p.endswith(os.path.basename(here))])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if "LOOM_WORKTREE" in os.environ:
    _remap_installs(os.environ["LOOM_CHECKOUT"], os.environ["LOOM_WORKTREE"])
    _remap_stubs(os.environ["LOOM_CHECKOUT"], os.environ["LOOM_WORKTREE"])
_run_hidden_sitecustomize()
