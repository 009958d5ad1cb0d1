"""The `loom` command: its list of commands, and the one place where an error becomes an exit code."""

import gc
import keyword
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module

import click

from loomfile import __version__
from loomfile.commands.completion import complete_stage_names
from loomfile.commands.options import remember_target, target_options
from loomfile.model.errors import LoomError

# Each command is the function of that name in the module of that name, under `loomfile.commands`.
SECTIONS = {
    "Writing": ("init", "validate", "config", "schema", "graph", "doctor"),
    "Running": ("plan", "up", "run", "down", "dispatch"),
    "Watching": ("status", "attach", "logs", "show", "history", "ps", "report", "ui"),
    "Deciding": ("approve", "reject", "ask"),
    "Stepping in": ("revise", "edit", "shell", "chat"),
    "Results": ("diff", "apply", "check", "clean", "export", "import"),
    "Agents as users": ("mcp", "skill"),
}
BUG_EXIT_CODE = 70


class Commands(Mapping[str, click.Command]):
    """The commands by name, each imported when it is first asked for."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in iter(self):
            raise KeyError(name)
        identifier = f"{name}_" if keyword.iskeyword(name) else name
        command: click.Command = getattr(import_module(f"loomfile.commands.{identifier}"), identifier)
        complete_stage_names(command)
        return command

    def __iter__(self) -> Iterator[str]:
        return (name for names in SECTIONS.values() for name in names)

    def __len__(self) -> int:
        return sum(map(len, SECTIONS.values()))


class Sections(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError as error:  # click would exit 1, which says that a stage failed
            return _explain(error)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:<9}", self.commands[name].get_short_help_str(68)) for name in names])


@click.group(
    cls=Sections,
    commands=Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 a stage failed or was rejected, 2 bad file or usage, 3 waiting, 130 cancelled.",
)
@click.version_option(__version__, message="loom %(version)s")
@target_options
def loom(files: tuple[str, ...], project: str | None) -> None:
    """Compose for coding agents: run the stages in loom.yaml, and pay only for what changed."""
    remember_target(files, project)


def main() -> None:
    """Runs the command line, and exits with its code."""
    _restart_if_ascii()
    # Most of what a command allocates lives as long as it does, so frequent collections find nothing.
    gc.set_threshold(100_000, 10, 10)
    try:
        code = loom.main(prog_name="loom", standalone_mode=False) or 0
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except Exception as error:
        code = _explain(error)
    gc.freeze()  # spares the collection at exit
    sys.exit(code)


def _restart_if_ascii() -> None:
    """Starts again in Python's UTF-8 mode if this Python can pass only ASCII in paths, arguments and variables.

    That happens under the C locale with PYTHONUTF8=0. An option, unlike a variable, is not inherited by stages.
    """
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _lost_its_state(missing: str) -> bool:
    folder, inside, _ = missing.partition("/.loom/")
    return bool(inside) and not os.path.exists(f"{folder}/.loom/.gitignore")


def _explain(error: BaseException) -> int:
    from loomfile.integrations.github import annotate_error
    from loomfile.model.secrets import MASK
    from loomfile.views.console import say

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    if isinstance(error, LoomError):
        say(str(error) if hasattr(error, "diagnostics") else f"loom: {error}")
        annotate_error(error)
        return error.exit_code
    if isinstance(error, FileNotFoundError) and _lost_its_state(str(error.filename)):
        say("loom: the .loom/ folder was deleted during the run, and the recorded results with it")
        say("If a stage runs `git clean -x` in place, add `-e .loom` to that command.")
        return 1
    if isinstance(error, OSError):
        say(f"loom: {error.filename or 'a write failed'}: {error.strerror or error}")
        say("Once that is mended, run the same command again. Finished work is kept, and running stages go on.")
        return 1
    import tempfile
    import traceback

    with tempfile.NamedTemporaryFile("w", prefix="loom-crash-", suffix=".txt", delete=False) as report:
        report.write(MASK("".join(traceback.format_exception(error))))
    say(f"loom: a bug in loom itself stopped it: {error!r}\nThe details, for a bug report, are in {report.name}")
    return BUG_EXIT_CODE
