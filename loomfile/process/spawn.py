"""Starts one job in a session of its own. It changes this process's folder and PATH, so is for the keeper."""

from __future__ import annotations

import errno
import os
import signal

TYPE_CHECKING = False  # importing `typing` would delay the first job
if TYPE_CHECKING:
    from loomfile.process.wire import Request

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class SpawnError(Exception):
    def __init__(self, message: str, code: int = 126) -> None:
        super().__init__(message)
        self.code = code


def reset_signals() -> None:
    """Undoes what `nohup`, or a shell's `&`, did to the engine, which jobs would otherwise inherit."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if number not in _IGNORED_BY_PYTHON and signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def spawn(request: Request, env: dict[str, str], stdout: int, stderr: int) -> int:
    """Returns the process's id, which is also that of its session and its group."""
    argv = request["argv"]
    try:
        os.chdir(request["cwd"])
        stdin = os.open(request["stdin"], os.O_RDONLY)
    except (OSError, ValueError) as error:
        raise SpawnError(f"cannot start the command: {error}") from error
    try:
        return _execute(argv, env, (stdin, stdout, stderr))
    except ValueError as error:
        raise SpawnError(f"cannot pass these arguments and variables to a program: {error}") from error
    except OSError as error:
        raise _explain(argv[0], error) from error
    finally:
        os.close(stdin)
        os.chdir("/")


def _execute(argv: list[str], env: dict[str, str], stdio: tuple[int, int, int]) -> int:
    os.putenv("PATH", env.get("PATH", os.defpath))  # posix_spawnp searches the caller's
    actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(stdio)]
    try:
        return os.posix_spawnp(
            argv[0] if argv else "",
            argv,
            env,
            file_actions=actions,
            setsid=True,
            setsigdef=_IGNORED_BY_PYTHON,
        )
    except NotImplementedError:  # Pythons built for old versions of macOS lack `setsid`
        import subprocess

        stdin, stdout, stderr = stdio
        child = subprocess.Popen(argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
        child.returncode = 0  # or Popen would reap it before the keeper can
        return child.pid


def _explain(program: str, error: OSError) -> SpawnError:
    if error.errno == errno.ENOENT and os.path.isfile(program) and "/" in program:
        return SpawnError(f"{program}: the interpreter on its #! line was not found", 127)
    if error.errno == errno.ENOENT:
        return SpawnError(f"{program}: command not found", 127)
    if error.errno == errno.E2BIG:
        return SpawnError(f"{program}: an argument or a variable is too long; pass it in a file instead")
    if error.errno == errno.ENOEXEC:
        return SpawnError(f"{program}: not a program for this machine, nor a script with a #! line")
    return SpawnError(f"{program}: {error.strerror}")
