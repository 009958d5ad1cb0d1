"""What loom needs from an agent CLI. An adapter does no I/O; the engine reads files, spawns, retries and times."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from loomfile.model.status import Reason
from loomfile.model.usage import Usage

Permissions = Literal["read-only", "edit", "full"]
Schema = Mapping[str, Any]


class Disk:
    """The files of the machine where the CLI runs, for an adapter to look up the user's settings. This one is empty."""

    def read(self, path: Path) -> str:
        """Returns a file's text, or "" if it cannot be read."""
        return ""

    def has(self, path: Path) -> bool:
        return False

    def find(self, folder: Path, pattern: str) -> list[Path]:
        """Returns the paths under a folder that match a glob, in order."""
        return []


class Call(NamedTuple):
    """One request to an agent CLI for a reply."""

    prompt: str
    cwd: Path
    scratch: Path  # where the launch's `files` are written
    permissions: Permissions = "edit"
    model: str | None = None
    effort: str | None = None
    system: str | None = None  # added to the CLI's own system prompt
    flags: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None  # the stage's outputs; the prompt asks for them too
    session: str | None = None  # the conversation to continue; it began in this cwd, unless `resumes_elsewhere`
    fork_of: str | None = None  # in place of `session`: a conversation to start from a copy of, from any folder
    commands: tuple[str, ...] = ()  # verify commands, which `edit` may run, with further arguments too
    allow: tuple[str, ...] = ()  # further commands that `edit` may run; `*` stands for any text
    readable: tuple[Path, ...] = ()  # folders outside cwd whose files the prompt may name
    mailbox: Path | None = None  # a folder outside cwd that `loom ask` writes to
    root: Path | None = None  # the top of the workspace, where cwd is below it
    checkout: Path | None = None  # the top of the user's own files, if the call runs in a worktree of them
    git_dir: Path | None = None  # the worktree's own, which is outside it
    writable: tuple[Path, ...] = ()  # other folders of the worktree's own that are outside it, such as for builds
    ports: tuple[int, ...] = ()  # of the stage's services, on 127.0.0.1
    artifacts: tuple[str, ...] = ()  # the stage's globs, from the top of the workspace
    ticket: str = ""  # a UUID, journalled before the call; the same again when a call in doubt is repeated
    repeated: bool = False  # the ticket was given before, to a call that was lost or in doubt
    env: Mapping[str, str] = {}  # that it will run with; of a node's own, only HOME and its like are known
    disk: Disk = Disk()
    sandbox: bool = True  # False: leave off a sandbox that the permission level can do without
    usd_left: float | None = None  # of the run's budget
    abandoned: tuple[tuple[str, str | None], ...] = ()  # the ticket and session of calls in doubt that it replaces
    own_files: tuple[str, ...] = ()  # the pipeline's YAML and prompt files, from the top of the workspace

    @property
    def home(self) -> Path:
        return Path(self.env.get("HOME") or Path.home())

    @property
    def users_root(self) -> Path:
        """Returns the top of the files that the user's own settings name: the checkout, or else the workspace."""
        return self.checkout or self.root or self.cwd

    @property
    def users_cwd(self) -> Path:
        """Returns the folder in which the user would have started the CLI by hand."""
        return self.users_root / self.cwd.relative_to(self.root) if self.checkout and self.root else self.cwd

    @property
    def own_folders(self) -> tuple[Path, ...]:
        """Returns the worktree's folders that are outside it, where a sandbox must let commands write."""
        return (*filter(None, [self.git_dir]), *self.writable)

    @property
    def above(self) -> tuple[Path, ...]:
        """Returns the workspace's root if `cwd` is below it, since the CLI must then be told of it."""
        return (self.root,) if self.root and self.root != self.cwd else ()

    @property
    def outside(self) -> tuple[Path, ...]:
        """Returns the readable folders that the agent does not work in, and so may not edit."""
        return tuple(folder for folder in self.readable if not self.cwd.is_relative_to(folder))

    @property
    def extra_folders(self) -> tuple[Path, ...]:
        """Returns `above` and `outside` together, for a CLI that has one list of extra folders."""
        return (*self.above, *self.outside)


class Launch(NamedTuple):
    """How to start the CLI's process for one call."""

    argv: tuple[str, ...]  # the first is the executable
    stdin: str = ""
    env: Mapping[str, str] = {}
    files: Mapping[str, str] = {}  # name in the scratch folder: content
    own_sandbox: bool = False  # the CLI starts a sandbox, which on macOS cannot be inside another
    git_excludes: tuple[str, ...] = ()  # what the CLI puts in the worktree, and the agent's `git add` must pass over
    notices: tuple[str, ...] = ()  # where the CLI falls short of what the stage asks
    is_driver: bool = False  # it is loom's own code, which drives an agent that works elsewhere


class Sandbox(NamedTuple):
    """How to find out, without calling a model, whether a CLI's own sandbox can start."""

    probe: tuple[str, ...]  # a command that fails, and says why, if it cannot
    without: str  # how to go on with none, as a sentence
    own_probe: tuple[str, ...] = ()  # the CLI's arguments for a slower probe, which overrules a failure of the first


class Billing(NamedTuple):
    """What decides whether a CLI bills an API key or a subscription."""

    keys: tuple[str, ...] = ()  # the variables that it prefers to a login
    has_login: bool = False


class Reply(NamedTuple):
    """The outcome of one call, whether it succeeded or failed."""

    text: str = ""
    structured: Any = None  # the value given through the CLI's own schema flag
    session: str | None = None  # set if the conversation can be continued, after a failure or a stop too
    usage: Usage = Usage()  # of this call alone
    totals: Usage = Usage()  # as the CLI reported them; the next reader in this conversation gets them
    model: str | None = None
    version: str | None = None
    denied: tuple[str, ...] = ()  # every refused tool call, a line each
    edits_denied: bool = False  # one of them was an edit
    cures: Mapping[str, str] = {}  # for each of them that was a command: how to permit it
    leftovers: tuple[Path, ...] = ()  # where the CLI leaves empty, read-only files if it is killed
    failure: Reason | None = None
    error: str = ""
    hint: str = ""
    in_doubt: bool = False  # it failed here, but the work may be going on elsewhere
    session_lost: bool = False  # it failed because the conversation to continue is unknown
    false_start: bool = False  # it died before it called a model, in a way that a second start is likely to avoid
    resets_at: float | None = None  # when the usage limit that it met ends, in Unix time


class Transcript(NamedTuple):
    """A conversation as the CLI has it on disk."""

    message_count: int  # of the model's
    text: str  # its last words
    totals: Usage  # as in `Reply`; empty if the CLI has not stored them


class Terminal(Protocol):
    """Opens a conversation in a CLI's own terminal interface, and reads what was said there."""

    def chat(self, call: Call) -> Launch:
        """Returns how to open `call.session` for a person, with the call's permissions. Its prompt is not used."""

    def home(self, call: Call) -> Path:
        """Returns the CLI's own folder, under which it keeps conversations."""

    def transcript(self, disk: Disk, home: Path, session: str) -> Transcript | None:
        """Returns a conversation as it stands, or None if the CLI does not have it."""


class Circumstances(NamedTuple):
    """What a reader cannot tell from the output alone."""

    ticket: str = ""  # as in `Call`
    session: str | None = None  # the conversation that the call continues
    sandboxed: bool = False  # the CLI was to start its sandbox
    capped: bool = False  # the call had `usd_left`
    was_stopped: bool = False  # loom ended it, so its exit code says nothing; set only for `finish`
    scratch: Path = Path()
    disk: Disk = Disk()  # empty for a call on another machine
    last_output: Callable[[], float] = time.time  # returns when the CLI last wrote, which may be long before it is read


class Reader(Protocol):
    """Parses one call's output, line by line, into a Reply."""

    retries_in_vain: bool  # the CLI is retrying what cannot succeed, such as a bad key or a dead sandbox: stop it now
    has_verdict: bool  # the CLI has reported its result, and not begun another turn: if it is stopped, keep the reply
    seconds_to_exit: float  # how long a CLI with a verdict may stay on in silence
    circumstances: Circumstances  # set by the engine before the first line

    @property
    def usage(self) -> Usage:
        """Returns what this call has used so far, as far as the CLI has said."""

    @property
    def side_file(self) -> str | None:
        """Returns the name of a second file in the scratch folder to follow, such as "stderr"."""

    def feed(self, line: bytes) -> list[str]:
        """Reads one line of stdout, and returns the agent's activity in it as short lines."""

    def feed_side_file(self, line: bytes) -> list[str]:
        """Reads one line of the file that `side_file` names, and returns the activity in it as `feed` does."""

    def finish(self, exit_code: int, stderr: str) -> Reply:
        """Returns the reply once the process has exited. Success needs exit 0 and a good end to the stream."""


class Adapter(Protocol):
    """Turns a call into one CLI's command line, and supplies the reader for its output."""

    @property
    def executable(self) -> str: ...

    @property
    def tested(self) -> str | None:
        """Returns the version of the CLI that the adapter was run against."""

    @property
    def install(self) -> str:
        """Returns how to install the CLI."""

    @property
    def login_probe(self) -> tuple[str, ...] | None:
        """Returns the arguments, to follow `executable`, that tell the login state without calling a model."""

    @property
    def resumes_elsewhere(self) -> bool:
        """Whether it can continue a conversation from another folder, and then works in the new one."""

    @property
    def forks(self) -> bool:
        """Whether it can start from a copy of a conversation that began in another folder, and work in the new one."""

    @property
    def terminal(self) -> Terminal | None:
        """Returns what `loom chat` needs, if the adapter has that."""

    def logged_in(self, exit_code: int, stdout: str) -> bool | None:
        """Whether the login probe's result shows a login; None if it cannot be told."""

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        """Returns (key, why) for each of the stage's keys, such as model or flags, that it cannot honour."""

    def sandbox(self, call: Call) -> Sandbox | None:
        """Returns the sandbox that the CLI would start for the call, if any."""

    def billing(self, call: Call) -> Billing:
        """Returns the API keys that would take the place of a subscription login."""

    def launch(self, call: Call) -> Launch:
        """Returns the argv, stdin, environment and files for a call."""

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        """Returns a reader for one call's output.

        `earlier` is the `totals` of the last reply in the conversation being continued. `schema` is the call's, for a
        CLI whose stream does not tell a typed answer from prose.
        """
