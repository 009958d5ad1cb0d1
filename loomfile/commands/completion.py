"""Stage names for the shell's completion. It runs at every Tab, so it loads no pydantic, jinja2 or trio."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from loomfile.model.errors import LoomError
from loomfile.model.names import path_of

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from loomfile.ops.target import Target
    from loomfile.state.journal import RunState


def complete_stage_names(command: click.Command) -> None:
    for param in command.params:
        if param.name in ("stage", "stages", "approve"):
            param.type = StageName()


class StageName(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        names: dict[str, None] = {}
        with suppress(LoomError, OSError):  # a message would land in the middle of the line being typed
            names = dict.fromkeys(_candidates(ctx, param, incomplete))
        return [CompletionItem(name) for name in names if name.startswith(incomplete)]


def _candidates(ctx: click.Context, param: click.Parameter, incomplete: str) -> Iterable[str]:
    from loomfile.ops.target import Target
    from loomfile.state.journal import find_run

    def given(name: str) -> list[Any]:
        """Returns an option's values from before the command and after it."""
        values = (level.params.get(name) for level in (ctx.find_root(), ctx))
        return [value for value in values if isinstance(value, str | tuple | bool) and value]

    files = tuple(str(Path(file).expanduser()) for files in given("files") for file in files)
    target = Target(files, (given("project") or [None])[-1], bool(given("rehearsal")), (given("run") or [None])[-1])
    if param.name != "stage":  # for a run to come
        paths = [name for name, stage in _written(target) if param.name != "approve" or "approve" in stage]
        if "[" not in incomplete:
            return paths
        last = find_run(target.project_to_read(), target.run)
        return _as_typed(last, (name for name in last.names() if path_of(name) in paths), incomplete)
    state = find_run(target.project_to_read(), target.run)
    names = state.open_asks if ctx.command.name in ("approve", "reject") else state.names()
    if ctx.command.name in ("edit", "shell", "chat"):  # they take no group and no fan-out
        names = [name for name in names if not state.children(name)]
    return _as_typed(state, names, incomplete)


def _as_typed(state: RunState, names: Iterable[str], incomplete: str) -> Iterator[str]:
    """Yields each name with its items' values, or with their indexes if one of those has been typed."""
    for name in names:
        yield by_value if (by_value := state.items.typed(name)).startswith(incomplete) else name


def _written(target: Target) -> Iterator[tuple[str, dict[str, Any]]]:
    from loomfile.spec.find import yaml_named

    override = None if target.files[1:] else yaml_named(target.path.parent, f"{target.path.stem}.override")
    for path in filter(None, (target.path, override, *map(Path, target.files[1:]))):
        yield from _stages(_read(path), "", (path,))


def _read(path: Path) -> Any:
    import yaml

    try:
        # The base loader keeps a stage named `on` or `1.10` as it was typed.
        return yaml.load(path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except (yaml.YAMLError, OSError):
        return None


def _merged(written: Any) -> dict[str, Any]:
    """Returns a map with its `<<` keys merged in, which the base loader does not do."""
    if isinstance(written, list):
        return {key: value for each in reversed(written) for key, value in _merged(each).items()}
    if not isinstance(written, dict):
        return {}
    return _merged(written.get("<<")) | {key: value for key, value in written.items() if key != "<<"}


def _stages(group: Any, prefix: str, files: tuple[Path, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each stage in a group, with its path. `files` ends in the one being read, after those that use it."""
    for name, written in _merged(_merged(group).get("stages")).items():
        if not name.startswith("x-") and (stage := _merged(written)):
            yield prefix + name, stage
            yield from _stages(stage, f"{prefix}{name}.", files)
            if "uses" in stage and (used := (files[-1].parent / str(stage["uses"])).resolve()) not in files:
                yield from _stages(_read(used), f"{prefix}{name}.", (*files, used))
