"""What the CLIs' own sandboxes have in common: how to tell that one cannot start, and how to reach a service from it.

On Linux they all use bubblewrap. When that cannot start, every command fails and the CLI still reports success.
"""

import re
import shlex
from collections.abc import Sequence

RELAY_FILE = "reach-services.sh"

# Shell scripts, since the machine that runs them may be a node of another kind than this one.
_SEATBELT = "[ -x /usr/bin/sandbox-exec ] && exec /usr/bin/sandbox-exec -p '(version 1)(allow default)' /usr/bin/true\n"
_INSTALLED = """for program in {}; do
  command -v "$program" >/dev/null || {{ echo "$program is not installed"; exit 1; }}
done
"""
_BUBBLEWRAP = "exec bwrap --unshare-user --unshare-net --unshare-pid --ro-bind / / {}/bin/sh -c :"
_CANNOT_START = re.compile(
    r"^bwrap: (?:.*(?:namespace|[ug]id map|RTM_NEW|mount proc|Failed to make / slave|pivot_root)).*"
    r"|^sandbox-exec: sandbox_apply.*",
    re.M,
)
# The sandbox has a loopback of its own, and only clients that honour HTTP_PROXY would find the way out of it.
# Outside the sandbox the service itself is listening, so nothing is started.
_RELAY = """loom_reach() {
  local listening proxy=${HTTP_PROXY#*//} login= try
  listening=$(printf ':%04X 0*:0000 0A' "$1")
  grep -qs "$listening" /proc/net/tcp /proc/net/tcp6 && return
  case $proxy in *@*) login=",proxy-authorization='${proxy%@*}'" ;; esac
  (socat "TCP-LISTEN:$1,bind=127.0.0.1,fork,reuseaddr" "PROXY:127.0.0.1:127.0.0.1:$1,proxyport=${proxy##*:}$login" \\
    </dev/null >/dev/null 2>&1 &)
  for try in $(seq 100); do grep -qs "$listening" /proc/net/tcp && break; sleep 0.01; done
  export NO_PROXY="${NO_PROXY:-localhost,127.0.0.1,::1}" no_proxy="${no_proxy:-localhost,127.0.0.1,::1}"
}
if [ -n "${HTTP_PROXY:-}" ] && [ -e /proc/net/tcp ] && command -v socat >/dev/null; then
  for loom_port in PORTS; do loom_reach "$loom_port"; done
fi
"""


def probe(*programs: str, mounts_proc: bool = False) -> tuple[str, ...]:
    """Returns a command that starts an empty sandbox, or else fails and says why. `programs` are needed on Linux."""
    script = _SEATBELT + _INSTALLED.format(" ".join(programs)) + _BUBBLEWRAP.format("--proc /proc " * mounts_proc)
    return "/bin/sh", "-c", script


def start_failure(output: str) -> str:
    """Returns the line with which bubblewrap or Seatbelt refused to start, or "" if there is none."""
    found = _CANNOT_START.search(output)
    return found[0] if found else ""


def cure(words: str, without: str) -> str:
    """Returns what to do about a sandbox that failed with these words. `without` says how to go on with none."""
    if "not installed" in words:
        mend = "Install bubblewrap and socat (`sudo apt-get install bubblewrap socat`)."
    elif "sandbox-exec" in words:
        mend = "Run loom outside any other sandbox: macOS cannot nest them."
    else:
        mend = (
            "Allow user namespaces: on Ubuntu, `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; "
            "elsewhere, `sudo sysctl user.max_user_namespaces=15000`. A container has to be started with them allowed."
        )
    return f"{mend} {without}"


def relay_script(ports: Sequence[int], users_own: str | None) -> str:
    """Returns a script, to be sourced before each command, that makes the stage's services answer on their ports.

    `users_own` is the path of the script whose place it takes.
    """
    script = _RELAY.replace("PORTS", " ".join(map(str, ports)))
    return script + (f"[ ! -r {shlex.quote(users_own)} ] || . {shlex.quote(users_own)}\n" if users_own else "")
