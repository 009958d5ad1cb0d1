"""Tells the user when an agent CLI would bill an API key rather than their subscription."""

from collections.abc import Collection
from io import StringIO
from pathlib import Path

from loomfile.agents.adapter import Call
from loomfile.engine.clis import Cli
from loomfile.engine.config import RunConfig
from loomfile.engine.disks import LocalDisk
from loomfile.spec.fields import flattened


def key_notices(cli: Cli, call: Call, config: RunConfig, set_by_env: Collection[str]) -> list[str]:
    """Returns a notice for each key that takes the place of a login. `set_by_env` names what `env` sets.

    Without a login, a key is the only way in, and goes unmentioned. One from `env_file` is mentioned all the same:
    it is often the application's own.
    """
    billing = cli.adapter.billing(call)
    notices = []
    for name in billing.keys:
        is_from_file = name in config.env_files and name not in set_by_env
        if call.env.get(name) and (billing.has_login or is_from_file):
            source = "`env`" if name in set_by_env else _env_file_of(name, config) if is_from_file else "your shell"
            login = "your subscription login" if billing.has_login else "any subscription login"
            notices.append(
                f"{cli.name} bills the API key in {name}, from {source}, in place of {login}; "
                f"to withhold it, add `env: {{{name}: null}}`"
            )
    return notices


def _env_file_of(name: str, config: RunConfig) -> str:
    """Returns the last file under `env_file` that sets the variable, in words."""
    from dotenv.parser import parse_stream

    for file in reversed(list(flattened(config.pipeline.graph.source.written["env_file"]))):
        text = LocalDisk().read(file.location.file.path.parent / Path(file).expanduser())
        if any(binding.key == name for binding in parse_stream(StringIO(text))):
            return f"the env_file {file}"
    return "`env_file`"
