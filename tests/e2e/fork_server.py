"""Imports loom once, then forks a process for each command that `warm.py` sends.

Usage: python fork_server.py LOOM_SCRIPT SOCKET_DESCRIPTOR

A forked process differs from one that really started in these ways: all of loom is already imported, it has this
server's hash seed, and other processes see this server's command line and environment in place of its own.
"""

import ast
import atexit
import functools
import gc
import importlib
import os
import pkgutil
import random
import runpy
import socket
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

PACKAGE = "loomfile"
LIBRARIES = ("dotenv", "jsonschema", "pathspec", "tabulate")  # loom imports these only inside functions
EXTRAS = {"mcp", "ray"}  # slow to import, and few commands need them
# Prefixes of the variables that Python and its libraries read as they start. A command that sets one is not forked.
READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ", "LD_", "DYLD_")
CACHE = type(functools.cache(int))


class NeedsExtra(Exception):
    """Stops an import. Not an ImportError, which a module could take to mean that the extra is not installed."""


class RefuseExtras:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in EXTRAS:
            raise NeedsExtra


def is_ours(module_name):
    return module_name.partition(".")[0] == PACKAGE


def import_all(name):
    """Imports a module and all below it, but for those that need an extra."""
    with suppress(NeedsExtra):
        module = importlib.import_module(name)
        for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
            if found.name != "__main__":
                import_all(f"{name}.{found.name}")


@contextmanager
def environment_reads():
    """Yields a list that gains the module and line of each of loom's top-level statements that reads os.environ."""
    reads, usual = [], type(os.environ)

    def note():
        frame = sys._getframe()
        while frame.f_code.co_name != "<module>" or "__name__" not in frame.f_globals:
            frame = frame.f_back
        place = (frame.f_globals["__name__"], frame.f_lineno)
        if is_ours(place[0]) and place not in reads:
            reads.append(place)

    class Watched(usual):
        def __getitem__(self, name):
            if not name.startswith(READ_AT_START):
                note()
            return super().__getitem__(name)

        def __iter__(self):
            note()
            return super().__iter__()

    os.environ.__class__ = Watched
    try:
        yield reads
    finally:
        os.environ.__class__ = usual


class EnvironmentConstant:
    """A global that is computed from the environment at import, such as the mask of secrets."""

    def __init__(self, module_name, line):
        self.module = sys.modules[module_name]
        file = self.module.__file__
        match next(each for each in ast.parse(Path(file).read_bytes()).body if each.end_lineno >= line):
            case ast.Assign(targets=[ast.Name(name)], value=value) | ast.AnnAssign(target=ast.Name(name), value=value):
                self.code = compile(ast.Expression(value), file, "eval")
            case _:
                sys.exit(f"{file}:{line} reads the environment at import. Only `NAME = ...` can be redone in a fork.")
        old = getattr(self.module, name)
        self.holders = [
            (module, alias)
            for module in loom_modules()
            for alias, value in vars(module).items()
            if value is old and (alias == name or gc.is_tracked(old))  # unrelated globals share None or a number
        ]
        if gc.is_tracked(old) and len(gc.get_referrers(old)) > len(self.holders) + 1:
            sys.exit(f"{file}:{line}: {name} is kept in more than globals at import, so a fork cannot replace it.")

    def recompute(self):
        value = eval(self.code, vars(self.module))
        for module, alias in self.holders:
            setattr(module, alias, value)


def loom_modules():
    return [module for name, module in sys.modules.items() if is_ours(name)]


def warm_up():
    """Imports loom and builds its models. Returns the constants that each fork must compute again."""
    for name in LIBRARIES:
        with suppress(ImportError):
            importlib.import_module(name)
    sys.meta_path.insert(0, RefuseExtras)
    with environment_reads() as reads:
        import_all(PACKAGE)
    sys.meta_path.remove(RefuseExtras)
    for module in loom_modules():
        for value in list(vars(module).values()):
            if isinstance(value, type) and is_ours(value.__module__) and hasattr(value, "model_rebuild"):
                value.model_rebuild()
            elif isinstance(value, CACHE):
                value.cache_clear()
    return [EnvironmentConstant(*place) for place in reads if place[0] in sys.modules]


def next_command(descriptor):
    """Serves until the tests close the socket. Returns only in a fork, with its command and standard streams."""
    with socket.socket(fileno=descriptor) as channel, Connection(os.dup(descriptor)) as tests:
        while streams := socket.recv_fds(channel, 1, 3)[1]:
            command = tests.recv()
            if not (pid := os.fork()):
                return command, streams
            for stream in streams:
                os.close(stream)
            tests.send(pid)
            tests.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def run(script):
    """Runs the script and exits as Python would, but frees no objects: that would copy most of the server's memory."""
    code = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if not isinstance(leaving.code, int):
            raise
        code = leaving.code
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main():
    script, descriptor = sys.argv[1:]
    sys.path[0] = os.path.dirname(script)
    gc.disable()
    constants = warm_up()
    generators = [each for each in gc.get_objects() if type(each) is random.Random]  # trio orders its tasks with one
    gc.freeze()  # or a collection in a fork would copy the server's memory
    gc.enable()

    command, streams = next_command(int(descriptor))
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    os.chdir(command["cwd"])
    os.umask(command["umask"])
    os.environ.clear()
    os.environ.update(command["env"])
    sys.argv[:] = [script, *command["arguments"]]
    tempfile.tempdir = None
    for generator in generators:
        generator.seed()
    for constant in constants:
        constant.recompute()
    run(script)


if __name__ == "__main__":
    main()
