"""How a script's environment counts in its key: by salted fingerprints, which mean nothing outside the project."""

import hmac
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from loomfile.cache.keys import VOLATILE
from loomfile.model.secrets import without_secrets
from loomfile.state.log import write_whole

# These differ between two terminals, or two logins, of one person at one task.
OF_THE_TERMINAL = re.compile(
    r"TERM|TERM_\w+|TERMINFO\w*|TERMINAL_EMULATOR|TERMCAP|COLORTERM|COLORFGBG|CLICOLOR\w*|NO_COLOR|FORCE_COLOR"
    r"|LS_COLORS|LSCOLORS|COLUMNS|LINES|TTY|GPG_TTY|SHELL|SHELL_SESSION_\w+|PS[0-4]|PROMPT_COMMAND|RPROMPT"
    r"|HIST(FILE|SIZE|FILESIZE|CONTROL|TIMEFORMAT|IGNORE)|PAGER|GIT_PAGER|MANPAGER|LESS|LESSOPEN|LESSCLOSE|EDITOR|VISUAL"
    r"|TMUX|TMUX_\w+|STY|WINDOW|WINDOWID|WINDOWPATH|ZELLIJ\w*|LC_TERMINAL\w*|WSL_INTEROP|GIT_ASKPASS|INSIDE_EMACS|NVIM"
    r"|(ITERM|KITTY|WEZTERM|ALACRITTY|GHOSTTY|WARP|KONSOLE|GNOME|KDE|VTE|TILIX|TERMINATOR|WT|VSCODE|CURSOR_TRACE)_\w+"
    r"|(STARSHIP|ATUIN|DIRENV|MCFLY|POSH|P9K|_P9K|__MISE|FZF|ZSH)_\w+"
    r"|USER|LOGNAME|MAIL|MOTD_SHOWN|SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY|ASKPASS)|GPG_AGENT_INFO|KRB5CCNAME"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|DBUS_\w+|SESSION_MANAGER|DESKTOP_\w+|SWAYSOCK|I3SOCK"
    r"|XDG_(SESSION_\w+|RUNTIME_DIR|SEAT\w*|VTNR|CURRENT_DESKTOP|ACTIVATION_TOKEN)"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|MANAGERPID"
    r"|SECURITYSESSIONID|LaunchInstanceID|COMMAND_MODE|XPC_\w+|__CF\w+"
)


class Environment:
    """The variables that this command inherited, with `env_file`'s."""

    def __init__(self, folder: Path, variables: Mapping[str, str], declared: Collection[str], *, record: bool) -> None:
        self._folder = folder
        self._record = record
        self._counted = {
            name: value
            for name, value in variables.items()
            if name != "RAY_ADDRESS"  # where a stage runs is in no key
            and not VOLATILE.fullmatch(name)
            and not OF_THE_TERMINAL.fullmatch(name)
        }
        self._public = without_secrets(self._counted, declared)
        self.secrets = {name: value for name, value in self._counted.items() if self._public[name] != value}

    @cached_property
    def digest(self) -> str:
        """A digest of every variable that counts, secrets by name only. Its parts are kept, to name a change."""
        digest = self.fingerprint(self._fingerprints)
        if self._record and not (self._folder / digest).exists():
            write_whole(self._folder / digest, json.dumps(self._fingerprints).encode())
        return digest

    def fingerprint(self, value: object) -> str:
        return hmac.digest(self._salt, json.dumps(value, sort_keys=True).encode(), "sha256").hex()[:16]

    def changed_since(self, digest: str | None) -> list[str]:
        """Returns the names that differ from the environment with that digest, or none if it is unknown here."""
        if not (digest and digest.isalnum() and (self._folder / digest).exists()):
            return []
        then, now = json.loads((self._folder / digest).read_bytes()), self._fingerprints
        return sorted(name for name in {*then, *now} if then.get(name) != now.get(name))

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return {name: self.fingerprint([name, value]) for name, value in self._public.items()}

    @cached_property
    def _salt(self) -> bytes:
        file = self._folder / "salt"
        if not file.exists():
            self._folder.mkdir(exist_ok=True)
            with suppress(FileExistsError):  # a plan beside a live engine was first
                write_whole(file, os.urandom(16), exclusive=True)
        return file.read_bytes()


def forget_environments(folder: Path, kept: Iterable[str | None]) -> None:
    if folder.is_dir():
        for name in set(os.listdir(folder)).difference(kept, ["salt"]):
            (folder / name).unlink()
