"""The user's own settings for Codex, as far as loom has to work with them."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

from loomfile.agents.adapter import Call
from loomfile.agents.base import take_option
from loomfile.agents.stream import Fields


def codex_home(call: Call) -> Path:
    return Path(call.env.get("CODEX_HOME") or call.home / ".codex")


def overrides(flags: Sequence[str]) -> list[str]:
    """Returns each `name=value` that the flags give with -c."""
    return re.findall(r"(?:^|\0)(?:-c|--config)[\0=]?\s*([^\0]*)", "\0".join(flags))


def trust_level(call: Call) -> str:
    """Returns "trusted" or "untrusted" if the user has said that of the checkout, and otherwise ""."""
    projects = _user_config(call)["projects"]
    return projects[str(call.users_cwd)].text("trust_level") or projects[str(call.users_root)].text("trust_level")


def has_network(call: Call) -> bool:
    """Whether the user has opened the network to commands in the sandbox."""
    layers = [_user_config(call)]
    for profile in take_option(call.flags, "--profile")[0] + take_option(call.flags, "-p")[0]:
        layers.append(_parse(call.disk.read(codex_home(call) / f"{profile}.config.toml")))
    if trust_level(call) == "trusted":
        folders = (call.users_root, call.users_cwd)
        layers += [_parse(call.disk.read(folder / ".codex/config.toml")) for folder in folders]
    layers += map(_parse, overrides(call.flags))
    values = [layer["sandbox_workspace_write"].raw.get("network_access") for layer in layers]
    return next((value for value in reversed(values) if value is not None), False) is True


def _user_config(call: Call) -> Fields:
    return _parse("" if "--ignore-user-config" in call.flags else call.disk.read(codex_home(call) / "config.toml"))


def _parse(text: str) -> Fields:
    try:
        return Fields(tomllib.loads(text))
    except tomllib.TOMLDecodeError:
        return Fields()  # Codex will say what is wrong with it
